"""`autotest sweep --rules`: valid calls of each op that has a rule, in each strategy that the rule offers."""
