"""The conventions of transformers and PEFT. A model that follows none of them gets each function's neutral answer."""
