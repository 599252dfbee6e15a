"""What work launches: the passes of a built-in or a traced model, and the steps and loops made of them."""
