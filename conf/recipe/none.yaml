# @package _global_
# The general defaults, even for data that has a recipe of its own.
