"""All that knows of other libraries' models. The packages below it declare what they need as small protocols, and the
engine passes these modules in. None imports its library before a model of that library turns up."""
