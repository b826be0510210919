"""All traffic between ranks: tensors through a transport, and small messages through the control channel."""
