"""The graph form of tagged ops: the calls, and their bodies of stock ops."""
