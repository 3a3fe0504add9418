"""The Flax decoder, its sampler, and Hugging Face import and export."""
