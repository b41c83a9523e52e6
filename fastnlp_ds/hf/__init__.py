"""How to find, save and step into Transformers and peft models. Neither is imported until it is needed."""
