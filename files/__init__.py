"""Users' files, read strictly and written safely: pictures, masks, depth maps and data sets."""
