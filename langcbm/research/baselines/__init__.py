"""The models that LangCBM is compared with."""
