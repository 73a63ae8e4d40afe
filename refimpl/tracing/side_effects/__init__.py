"""What a trace wrote to Python objects, and how each call repeats or refuses it."""
