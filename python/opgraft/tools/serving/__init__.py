"""Takes models, with their op libraries, to other processes and to servers."""
