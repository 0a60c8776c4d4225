package chaos

import (
	"slices"
	"syscall"

	"github.com/telpher-io/telpher/internal/cache/drive"
)

type file struct {
	drive.File
	system *System
	path   string
}

func (f *file) Read(b []byte, offset int64) (int, error) {
	s := f.system
	if err := s.enter(f.path); err != nil {
		return 0, err
	}
	if s.strikes(ShortRead) {
		b = b[:1+s.intN(len(b))]
	}
	n, err := f.File.Read(b, offset)
	if n > 0 && s.strikes(ReadFlip) {
		s.flip(b[:n])
	}
	return n, err
}

func (f *file) Write(b []byte, offset int64) (n int, err error) {
	s := f.system
	if s.suffers(Full, f.path) {
		return 0, syscall.ENOSPC
	}
	if s.strikes(ShortWrite) {
		b = b[:1+s.intN(len(b))]
	}
	if s.strikes(LostWrite) {
		return len(b), nil
	}
	if s.strikes(WriteFlip) {
		b = slices.Clone(b)
		s.flip(b)
	}
	err = s.change(f.path, false, func() (err error) {
		n, err = f.File.Write(b, offset)
		return err
	})
	return n, err
}

func (f *file) Allocate(size int64) error {
	if f.system.suffers(Full, f.path) {
		return syscall.ENOSPC
	}
	return f.system.change(f.path, false, func() error { return f.File.Allocate(size) })
}

// Close may report an earlier write's failure, as network file systems do.
func (f *file) Close() error {
	if err := f.File.Close(); err != nil {
		return err
	}
	return f.system.enter(f.path)
}

func (s *System) flip(b []byte) { b[s.intN(len(b))] ^= 1 << s.intN(8) }
