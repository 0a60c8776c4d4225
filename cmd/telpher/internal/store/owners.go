package store

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

// Owners are the running caches that may have a directory's chunks in RAM too.
type Owners struct {
	// server is nil if none was reached. token is its name for the directory, or 0 for a shared one.
	server *socket.Session
	socket string
	token  uint64
	// identities are those that the server has anywhere.
	identities []proto.Identity
	// Unreached describes each copy that is out of reach, and what to do about it.
	Unreached []string
}

// InUse reports whether a running cache has the directory, or may share it.
func (s *Store) InUse() bool { return s.accounts > 0 || s.folder.HasOwner() }

// Reach connects to the server that has the directory. socket, if not empty, replaces the path that the server gave.
func (s *Store) Reach(ctx context.Context, socket string) *Owners {
	o := &Owners{socket: socket}
	switch {
	case s.accounts > 0:
		o.leavef("owners that share the directory (%d) keep what they have in RAM and in their own --dir: "+
			"on each host, run this on its --dir, or with --server SOCKET, or restart it", s.accounts)
	case s.folder.HasOwner():
		note, err := s.folder.ReadNote()
		if err != nil {
			o.leavef("a program that has the directory open keeps them in its RAM, and may write them again: "+
				"stop it, and repeat this (it names no server: %v)", err)
		}
		if o.token = note.Token; socket == "" {
			o.socket = note.Socket
		}
	}
	if o.socket == "" {
		return o
	}
	if err := o.connect(ctx); err != nil {
		o.leavef("the server cannot be reached at %s: %v; it keeps them in RAM, and may write them again: "+
			"give its socket as --server, or stop it, and repeat this", o.socket, err)
	}
	return o
}

func (o *Owners) connect(ctx context.Context) error {
	connected, err := socket.Dial(ctx, o.socket)
	if err != nil {
		return err
	}
	server := connected.(*socket.Session)
	if o.identities, err = server.Identities(ctx, o.token); err != nil {
		server.Close()
		return err
	}
	o.server = server
	return nil
}

// Close leaves the server.
func (o *Owners) Close() {
	if o.server != nil {
		o.server.Close()
	}
}

func (o *Owners) leavef(format string, args ...any) {
	o.Unreached = append(o.Unreached, fmt.Sprintf(format, args...))
}

// forget has the server drop chunks, and notes in r what that did and what remains.
func (o *Owners) forget(ctx context.Context, r *Removal, what proto.Erasure) {
	defer func() { r.Remains = append(r.Remains, o.Unreached...) }()
	if o.server == nil {
		return
	}
	what.Directory = o.token
	erased, err := o.server.Forget(ctx, what)
	if r.RemovedRAMChunks += int(erased.RAMChunks); err != nil {
		o.leavef("the server at %s has not removed them all: %v", o.socket, err)
	}
	for _, place := range erased.Unreached {
		o.leavef("the server at %s has not reached %s", o.socket, place)
	}
	if what.Reach != proto.OneDirectory {
		return
	}
	stats, err := o.server.Stats(ctx)
	if err != nil {
		o.leavef("the server at %s has not told its other tiers: %v", o.socket, err)
	}
	if stats.Dirs > 1 && stats.Chunks > 0 {
		o.leavef("the server has %d chunks in its other directories: `telpher forget --all` reaches those", stats.Chunks)
	}
	if stats.Backend(proto.Shared).Enabled && o.token != 0 {
		o.leavef("the server also has a shared directory, from which it may load them again: `telpher forget --all` reaches that")
	}
	if stats.Backend(proto.Peer).Enabled {
		o.leavef("the server also has peers, from which it may load them again: `telpher forget --all` reaches those")
	}
	if stats.Backend(proto.S3).Enabled {
		o.leavef("the server also has a bucket, from which it may load them again: `telpher forget --all` reaches that")
	}
}
