"""`fastnlp-ds check`: a script's first steps as written, beside the same steps in one process on fastNLP's driver.

`command` starts both runs through `runner`. In the first, `ranks` records each batch, gradient and weight. In the
second, `reference` takes the same steps, and `gaps` measures how far they are from the record.
"""
