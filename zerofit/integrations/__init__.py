"""All that zerofit knows of other libraries' models. The packages below see it only through their own protocols."""
