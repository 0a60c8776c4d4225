package proto

// An Identity is a namespace, with the label that its chunks came with.
type Identity struct {
	Namespace Namespace
	Label     string
}

// An Erasure names chunks for an owner to forget: one namespace's, in the arena and in all its directories.
type Erasure struct {
	Namespace Namespace
	// Everything stands for every namespace, in the arena and in the one directory that is named, if any.
	Everything bool
	// Directory is the token in a directory's note, or 0. An owner that has no such directory refuses.
	Directory uint64
}
