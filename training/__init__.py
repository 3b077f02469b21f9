"""The machinery of a training run. What is learnt is in `pretrain.py` and `finetune.py`."""
