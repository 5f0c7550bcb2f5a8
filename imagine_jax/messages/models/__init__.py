"""The models of Jampani, Eslami, Tarlow, Kohli and Winn. Each module's `model` builds one."""
