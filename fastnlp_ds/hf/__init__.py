"""All that knows Transformers and peft. Neither is imported unless the script has a model of theirs."""
