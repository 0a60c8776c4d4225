package control

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// version covers the handshake, the control messages and the frames of package tcp.
const version = 1

// An envelope has this shape in every version, so that any two can tell each other why they part.
type envelope struct {
	Magic   [4]byte
	Version uint16
	Refusal bool
	Size    uint16
}

var magic = [4]byte{'T', 'L', 'P', 'H'}

// A Token names a control connection to its streams. The zero Token asks for a new connection.
type Token [16]byte

// A greeting is the client's first message, and without the secret the server's answer.
type greeting struct {
	greetingHead
	name string
}

type greetingHead struct {
	Secret      [32]byte
	Token       Token
	Replaces    Token
	Incarnation [16]byte
	Silence     time.Duration
	// Offers has a bit for each thing that takes both sides. Bits that a release does not know are ignored.
	Offers    uint64
	NameBytes uint8
}

const (
	offersCleartext = 1 << iota
	offersCheckedCleartext
)

func (c Config) greeting(t Token) greeting {
	head := greetingHead{Token: t, Incarnation: c.Hello.Incarnation, Silence: c.Silence, NameBytes: uint8(len(c.Hello.Name))}
	if c.Hello.Cleartext && c.Hello.CheckGets {
		head.Offers |= offersCheckedCleartext
	} else if c.Hello.Cleartext {
		head.Offers |= offersCleartext
	}
	return greeting{head, c.Hello.Name}
}

func (g greeting) hello() Hello {
	checked := g.Offers&offersCheckedCleartext != 0
	return Hello{Name: fault.Printable(g.name), Incarnation: g.Incarnation, Cleartext: checked || g.Offers&offersCleartext != 0, CheckGets: checked}
}

func writeGreeting(w io.Writer, g greeting) error {
	head, err := binary.Append(nil, binary.LittleEndian, g.greetingHead)
	if err != nil {
		return err
	}
	return writeEnvelope(w, false, append(head, g.name...))
}

func writeRefusal(w io.Writer, why error) error { return writeEnvelope(w, true, fault.Encode(why)) }

func writeEnvelope(w io.Writer, refusal bool, body []byte) error {
	head, err := binary.Append(nil, binary.LittleEndian, envelope{magic, version, refusal, uint16(len(body))})
	if err == nil {
		_, err = w.Write(append(head, body...))
	}
	return err
}

// A refusal is a handshake that was understood and failed, unlike one that was cut short.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

func readGreeting(r io.Reader) (g greeting, err error) {
	var e envelope
	if err := binary.Read(r, binary.LittleEndian, &e); err != nil {
		return g, err
	}
	switch {
	case e.Magic != magic:
		return g, errors.New("the peer is not a Telpher agent")
	case e.Version != version:
		return g, refusal{fault.Invalidf("one agent speaks version %d of the transfer protocol and the other version %d", e.Version, version)}
	case e.Size > fault.MaxEncodedBytes:
		return g, fmt.Errorf("a greeting of %d bytes, where the most is %d", e.Size, fault.MaxEncodedBytes)
	}
	body := make([]byte, e.Size)
	if _, err := io.ReadFull(r, body); err != nil {
		return g, err
	}
	if e.Refusal {
		return g, refusal{fault.Decode(body)}
	}
	n, err := binary.Decode(body, binary.LittleEndian, &g.greetingHead)
	if err != nil || len(body)-n < int(g.NameBytes) || g.Silence <= 0 {
		return greeting{}, fmt.Errorf("a malformed greeting of %d bytes", len(body))
	}
	g.name = string(body[n:][:g.NameBytes]) // What follows is for later releases.
	return g, nil
}
