"""Every private or version-dependent torch name that the other folders need."""
