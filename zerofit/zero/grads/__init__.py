"""From autograd's gradients to reduced shards."""
