package socket

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/arena"
)

const (
	maxGreetingBytes = 16 << 10
	// handshakeTimeout is how long either side waits for the other's greeting.
	handshakeTimeout = 5 * time.Second
)

// maxSocketPath is the room for a path in sockaddr_un.
const maxSocketPath = 107

// CheckPath refuses what cannot be the path of a socket with file permissions.
func CheckPath(path string) error {
	switch {
	case path == "" || path[0] == '@' || path[0] == 0:
		return fmt.Errorf("socket %q: it has to be a path in the file system", path)
	case len(path) > maxSocketPath:
		return fmt.Errorf("socket %q: its path has %d bytes, and Linux allows %d", path, len(path), maxSocketPath)
	}
	return nil
}

// Greet sends one side's first frame, with descriptors.
func Greet(conn *net.UnixConn, f Frame, descriptors []int) error {
	var rights []byte
	if len(descriptors) > 0 {
		rights = unix.UnixRights(descriptors...)
	}
	_, _, err := conn.WriteMsgUnix(Append(nil, f), rights, nil)
	return err
}

// ReadGreeting reads the other side's first frame, after which that side waits.
// The files are the caller's to close, also when there is an error.
func ReadGreeting(conn *net.UnixConn) (Frame, []*os.File, error) {
	data, rights := make([]byte, maxGreetingBytes), make([]byte, unix.CmsgSpace(4*(arena.MaxSegments+listenerFiles)))
	n, rightsBytes, _, _, err := conn.ReadMsgUnix(data, rights)
	if err != nil {
		return Frame{}, nil, err
	}
	var files []*os.File
	messages, _ := unix.ParseSocketControlMessage(rights[:rightsBytes]) // The caller counts the files.
	for i := range messages {
		descriptors, _ := unix.ParseUnixRights(&messages[i])
		for _, fd := range descriptors {
			files = append(files, os.NewFile(uintptr(fd), "received"))
		}
	}
	f, err := NewReader(io.MultiReader(bytes.NewReader(data[:n]), conn), maxGreetingBytes).Next()
	return f, files, err
}

// CloseAll closes the files of a greeting.
func CloseAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}
