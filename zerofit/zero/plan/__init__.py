"""What a rank will hold and move: the policy, the units, their layouts, bytes and traffic. Nothing is allocated."""
