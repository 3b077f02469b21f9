"""A panorama in the forms that other programs take."""
