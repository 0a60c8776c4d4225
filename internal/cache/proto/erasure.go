package proto

// An Erasure names chunks for an owner to forget: one identity's, of every split, in the arena and in all its directories.
type Erasure struct {
	Stem Stem
	// Everything stands for every identity, in the arena and in the one directory that is named, if any.
	Everything bool
	// Directory is the token in a directory's note, or 0. An owner that has no such directory refuses.
	Directory uint64
}
