package vfs

// An Op names a method of FS or File.
type Op string

// The operations.
const (
	OpOpen     Op = "open"
	OpStat     Op = "stat"
	OpList     Op = "list"
	OpMakeDir  Op = "mkdir"
	OpRename   Op = "rename"
	OpRemove   Op = "remove"
	OpTouch    Op = "touch"
	OpSync     Op = "fsync"
	OpSpace    Op = "statfs"
	OpResolve  Op = "resolve"
	OpLock     Op = "lock"
	OpRead     Op = "read"
	OpWrite    Op = "write"
	OpAllocate Op = "allocate"
	OpInfo     Op = "fstat"
	OpClose    Op = "close"
)

// A Call is one that Faulty has intercepted.
type Call struct {
	Op    Op
	Path  string
	Flags int
	// Data may be cut short or replaced before a read or a write. Moved is then how much of it was.
	Data   []byte
	Offset int64
	Moved  int
	// Info and Space are results, which may be changed afterwards.
	Info  Info
	Space Space

	do func(*Call) error
}

// Do passes the call on.
func (c *Call) Do() error { return c.do(c) }

// Faulty has Intercept decide what becomes of each call to an FS and its files. Intercept may wait, and
// returns the call's error. It must not return nil without Do, unless the call is one that only changes something.
type Faulty struct {
	FS        FS
	Intercept func(*Call) error
}

func (f Faulty) intercept(c *Call, do func(*Call) error) error {
	var own error
	c.do = func(c *Call) error {
		own = do(c)
		return own
	}
	err := f.Intercept(c)
	if own == nil {
		return pathError(string(c.Op), c.Path, err)
	}
	return err
}

// Open implements FS.
func (f Faulty) Open(path string, flags int) (File, error) {
	var file File
	err := f.intercept(&Call{Op: OpOpen, Path: path, Flags: flags}, func(*Call) (err error) {
		file, err = f.FS.Open(path, flags)
		return err
	})
	if err == nil {
		return &faultyFile{f, file, path}, nil
	} else if file != nil {
		file.Close()
	}
	return nil, err
}

// Stat implements FS.
func (f Faulty) Stat(path string) (Info, error) {
	c := &Call{Op: OpStat, Path: path}
	err := f.intercept(c, func(c *Call) (err error) {
		c.Info, err = f.FS.Stat(path)
		return err
	})
	return c.Info, err
}

// List implements FS.
func (f Faulty) List(dir string) (names []string, err error) {
	err = f.intercept(&Call{Op: OpList, Path: dir}, func(*Call) (err error) {
		names, err = f.FS.List(dir)
		return err
	})
	return names, err
}

// MakeDir implements FS.
func (f Faulty) MakeDir(path string) error {
	return f.intercept(&Call{Op: OpMakeDir, Path: path}, func(*Call) error { return f.FS.MakeDir(path) })
}

// Rename implements FS.
func (f Faulty) Rename(from, to string) error {
	return f.intercept(&Call{Op: OpRename, Path: from}, func(*Call) error { return f.FS.Rename(from, to) })
}

// Remove implements FS.
func (f Faulty) Remove(path string) error {
	return f.intercept(&Call{Op: OpRemove, Path: path}, func(*Call) error { return f.FS.Remove(path) })
}

// Touch implements FS.
func (f Faulty) Touch(path string) error {
	return f.intercept(&Call{Op: OpTouch, Path: path}, func(*Call) error { return f.FS.Touch(path) })
}

// Sync implements FS.
func (f Faulty) Sync(path string) error {
	return f.intercept(&Call{Op: OpSync, Path: path}, func(*Call) error { return f.FS.Sync(path) })
}

// Space implements FS.
func (f Faulty) Space(path string) (Space, error) {
	c := &Call{Op: OpSpace, Path: path}
	err := f.intercept(c, func(c *Call) (err error) {
		c.Space, err = f.FS.Space(path)
		return err
	})
	return c.Space, err
}

// Resolve implements FS.
func (f Faulty) Resolve(path string) (resolved string, err error) {
	err = f.intercept(&Call{Op: OpResolve, Path: path}, func(*Call) (err error) {
		resolved, err = f.FS.Resolve(path)
		return err
	})
	return resolved, err
}

// LockDir implements FS.
func (f Faulty) LockDir(dir string, exclusive bool) (unlock func(), err error) {
	err = f.intercept(&Call{Op: OpLock, Path: dir}, func(*Call) (err error) {
		unlock, err = f.FS.LockDir(dir, exclusive)
		return err
	})
	if err != nil && unlock != nil {
		unlock()
		return nil, err
	}
	return unlock, err
}

type faultyFile struct {
	system Faulty
	file   File
	path   string
}

func (f *faultyFile) move(op Op, b []byte, offset int64, move func([]byte, int64) (int, error)) (int, error) {
	c := &Call{Op: op, Path: f.path, Data: b, Offset: offset}
	err := f.system.intercept(c, func(c *Call) (err error) {
		c.Moved, err = move(c.Data, c.Offset)
		return err
	})
	return c.Moved, err
}

func (f *faultyFile) Read(b []byte, offset int64) (int, error) {
	return f.move(OpRead, b, offset, f.file.Read)
}

func (f *faultyFile) Write(b []byte, offset int64) (int, error) {
	return f.move(OpWrite, b, offset, f.file.Write)
}

func (f *faultyFile) Allocate(size int64) error {
	return f.system.intercept(&Call{Op: OpAllocate, Path: f.path}, func(*Call) error { return f.file.Allocate(size) })
}

func (f *faultyFile) Info() (Info, error) {
	c := &Call{Op: OpInfo, Path: f.path}
	err := f.system.intercept(c, func(c *Call) (err error) {
		c.Info, err = f.file.Info()
		return err
	})
	return c.Info, err
}

// Close closes the file whatever error it reports, as Linux does.
func (f *faultyFile) Close() error {
	closed := f.file.Close()
	return f.system.intercept(&Call{Op: OpClose, Path: f.path}, func(*Call) error { return closed })
}
