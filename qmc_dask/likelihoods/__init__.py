"""How scores become observations. Nothing outside this folder and the kernels asks which likelihood it has."""
