"""What the engine does to the model's modules beside sharding them: compiling, recomputation, memory formats."""
