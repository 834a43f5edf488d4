"""MOLED protocols as users name, describe and inspect them."""
