"""Networks, which know nothing of training or storage."""
