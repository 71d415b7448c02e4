"""The callbacks for the Hugging Face Trainer and for Lightning."""
