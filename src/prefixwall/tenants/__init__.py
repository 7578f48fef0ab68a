"""Who is asking: from a credential to a principal, its cache scope and its stamp."""
