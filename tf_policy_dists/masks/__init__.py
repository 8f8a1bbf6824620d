"""All that reads an action mask. No other folder knows how a mask may be laid out.

`parser` turns any layout into the flat one, and `tensors` runs that parser on tensors. `layouts`
applies it to the parts of an action space. `inputs` fills the mask inputs of a model.
"""
