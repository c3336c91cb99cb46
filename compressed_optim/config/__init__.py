"""DeepSpeed-shaped JSON configs: reading, checking, and building from them."""
