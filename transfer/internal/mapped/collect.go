package mapped

import (
	"bytes"
	"context"
	"crypto/subtle"
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/fdlimit"
	"github.com/telpher-io/telpher/internal/sys/nofork"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

const maxParcelBytes = 256

// goodbye tells a desk that its peer has unmapped and lives on. Closing alone would not.
var goodbye = []byte{1}

// otherUser is a desk's answer in place of an excessive parcel.
var otherUser = []byte{2}

// collect fetches a ticket's parcel. The caller has to call giveBack once it has nothing of it mapped.
func collect(ctx context.Context, ticket []byte) (p parcel, giveBack func(), err error) {
	const size = len(secret{})
	if len(ticket) != 3*size {
		return p, nil, fault.Errorf(fault.ErrNoPath, "a ticket of %d bytes, from a peer of another version", len(ticket))
	}
	if err := fdlimit.Spare(); err != nil {
		return p, nil, fault.Errorf(fault.ErrNoPath, "%v", err)
	}
	s := slip{secret(ticket), secret(ticket[size:]), secret(ticket[2*size:])}
	address := deskAddress(s.desk)
	conn, err := net.DialUnix(address.Net, nil, address) // never waits
	if errors.Is(err, unix.ECONNREFUSED) {
		return p, nil, fault.Errorf(fault.ErrNoPath, "the peer is on another host, or in another network namespace")
	}
	if err != nil {
		return p, nil, fault.Errorf(fault.ErrNoPath, "%v", err)
	}
	nofork.Mark(conn)
	giveBack = func() {
		_, _ = conn.Write(goodbye) // the desk may be gone
		conn.Close()
	}
	defer context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()
	if p, err = s.redeem(conn); err == nil {
		return p, giveBack, nil
	}
	giveBack()
	if ctx.Err() != nil {
		return p, nil, context.Cause(ctx)
	}
	return p, nil, fault.Errorf(fault.ErrNoPath, "the peer did not hand the region over: %v", err)
}

func (s slip) redeem(conn *net.UnixConn) (p parcel, err error) {
	if _, err := conn.Write(s.token[:]); err != nil {
		return p, err
	}
	message, control := make([]byte, maxParcelBytes), make([]byte, unix.CmsgSpace(4))
	n, controlBytes, _, _, err := conn.ReadMsgUnix(message, control)
	if err != nil {
		return p, err
	}
	// Control messages that do not parse carry no descriptor, which the caller then misses.
	headers, _ := unix.ParseSocketControlMessage(control[:controlBytes])
	for _, header := range headers {
		fds, _ := unix.ParseUnixRights(&header)
		for _, fd := range fds {
			p.close()
			p.file = os.NewFile(uintptr(fd), "the peer's region")
		}
	}
	if bytes.Equal(message[:n], otherUser) {
		p.close()
		return parcel{}, errors.New("it is another user's, and a mapping would give more than its bytes and access; its agent can choose to trust other users")
	}
	if n < len(s.proof) || subtle.ConstantTimeCompare(message[:len(s.proof)], s.proof[:]) == 0 {
		p.close()
		return parcel{}, errors.New("another process answered on its socket")
	}
	p.body = message[len(s.proof):n]
	return p, nil
}
