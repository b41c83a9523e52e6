"""All that touches fastNLP: its driver, its Trainer and Evaluator, and its own callbacks."""
