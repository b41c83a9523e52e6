"""fastNLP's own callbacks, made right for ZeRO, for several ranks and for a resume."""
