package kvcache

// OpenWith is Open, with a say in how an embedded owner is set up.
var OpenWith = open
