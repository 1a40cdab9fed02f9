package wire

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/fxamacker/cbor/v2"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/provider"
)

// maxValue bounds the encoded size of one value. It leaves room for the longest command line that Linux accepts.
const maxValue = 4 << 20

// Strings travel as bytes, because names and arguments need not be UTF-8.
var (
	encoding = must(cbor.EncOptions{String: cbor.StringToByteString, Time: cbor.TimeRFC3339NanoUTC}.EncMode())
	decoding = must(decodingOptions(cbor.ExtraDecErrorNone).DecMode())
	// requestDecoding keeps an old agent from overlooking a restriction that a later host asks for.
	requestDecoding = must(decodingOptions(cbor.ExtraDecErrorUnknownField).DecMode())
)

// decodingOptions refuses the features of CBOR that a hostile peer could use to cost much memory or time.
func decodingOptions(extra cbor.ExtraDecErrorCond) cbor.DecOptions {
	return cbor.DecOptions{
		ByteStringToString:  cbor.ByteStringToStringAllowed,
		FieldNameByteString: cbor.FieldNameByteStringAllowed,
		MaxNestedLevels:     8,
		IndefLength:         cbor.IndefLengthForbidden,
		TagsMd:              cbor.TagsForbidden,
		ExtraReturnErrors:   extra,
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A call is one request and its answers, on a stream of its own. It carries values, data and failures as messages.
type call struct {
	*mux.Stream
	// translate turns a failure of the stream itself, or a violation of the protocol, into the error to report.
	translate func(error) error
	// kinds are those that this end names in a failure, and recognises in one.
	kinds Kinds
	// received counts the bytes of the values that have come.
	received int
	// forgotten lists the processes that the call's request told the agent to forget.
	forgotten []provider.ProcessID
}

// plainCall returns a call that reports the errors of its stream as they are.
func plainCall(stream *mux.Stream) *call {
	return &call{Stream: stream, translate: func(err error) error { return err }}
}

// violation returns an error that wraps [mux.ErrProtocol]. At the host, translating such an error ends the session.
func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", mux.ErrProtocol, fmt.Sprintf(format, args...))
}

func (c *call) send(ctx context.Context, kind mux.Kind, data []byte) error {
	if err := c.Send(ctx, kind, data); err != nil {
		return c.translate(err)
	}
	return nil
}

// sendValue encodes value, and sends it in as many messages as it needs.
func (c *call) sendValue(ctx context.Context, value any) error {
	data, err := encoding.Marshal(value)
	if err != nil {
		return err
	}
	if len(data) > maxValue {
		return fmt.Errorf("%w: a request of %d bytes, and the most is %d", provider.ErrLimit, len(data), maxValue)
	}
	for ; len(data) > mux.MaxMessage; data = data[mux.MaxMessage:] {
		if err := c.send(ctx, kindPart, data[:mux.MaxMessage]); err != nil {
			return err
		}
	}
	return c.send(ctx, kindValue, data)
}

// sendFailure reports err to the peer as the call's outcome.
func (c *call) sendFailure(ctx context.Context, err error) {
	// If this cannot be sent, the peer has stopped listening.
	_ = c.Send(ctx, kindError, must(encoding.Marshal(describeFailure(err, c.kinds))))
}

// recv returns the next message, or the failure that the peer reported.
func (c *call) recv(ctx context.Context) (mux.Message, error) {
	m, err := c.Recv(ctx)
	switch {
	case errors.Is(err, io.EOF):
		return m, io.EOF
	case err != nil:
		return m, c.translate(err)
	case m.Kind != kindError:
		return m, nil
	}
	var f failure
	if err := c.decode(m.Data, &f); err != nil {
		return m, err
	}
	return m, f.asError(c.kinds)
}

// decode decodes one value. In a request, an unknown field is an [errors.ErrUnsupported].
func (c *call) decode(data []byte, value any) error {
	mode := decoding
	if _, isRequest := value.(*request); isRequest {
		mode = requestDecoding
	}
	err := mode.Unmarshal(data, value)
	if _, isUnknown := errors.AsType[*cbor.UnknownFieldError](err); isUnknown {
		return fmt.Errorf("%w: the sandbox's agent is of an earlier release, with protocol %d",
			errors.ErrUnsupported, Version)
	}
	if err != nil {
		return c.translate(violation("a malformed value: %.200q", err))
	}
	return nil
}

// recvItem decodes the next value of a series, or returns io.EOF at its end.
func (c *call) recvItem(ctx context.Context, value any) error {
	var data []byte
	for {
		m, err := c.recv(ctx)
		if err != nil {
			return err
		}
		c.received += len(m.Data)
		data = append(data, m.Data...)
		switch {
		case len(data) > maxValue:
			return c.translate(violation("a value of more than %d bytes", maxValue))
		case m.Kind == kindValue:
			return c.decode(data, value)
		case m.Kind != kindPart || len(m.Data) == 0:
			return c.translate(violation("a message of kind %d in place of a value", m.Kind))
		}
	}
}

// recvValue decodes a value that the peer must send.
func (c *call) recvValue(ctx context.Context, value any) error {
	err := c.recvItem(ctx, value)
	if errors.Is(err, io.EOF) {
		return c.translate(violation("a call ended without an answer"))
	}
	return err
}

// A dataReader reads a call's data messages as a byte stream.
type dataReader struct {
	ctx  context.Context
	call *call
	rest []byte
	err  error
}

func (r *dataReader) Read(p []byte) (int, error) {
	if len(r.rest) == 0 && r.err == nil {
		r.rest, r.err = r.call.recvData(r.ctx)
	}
	if len(r.rest) == 0 {
		return 0, r.err
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

func (r *dataReader) Close() error {
	r.call.Close()
	return nil
}

// recvData returns the bytes of the next message, which must be data, or io.EOF at the end.
func (c *call) recvData(ctx context.Context) ([]byte, error) {
	m, err := c.recv(ctx)
	if err != nil {
		return nil, err
	}
	if m.Kind != kindData || len(m.Data) == 0 {
		return nil, c.translate(violation("a message of kind %d in place of data", m.Kind))
	}
	return m.Data, nil
}

// A dataWriter writes a byte stream as data messages.
type dataWriter struct {
	ctx  context.Context
	call *call
}

func (w dataWriter) Write(p []byte) (int, error) { return w.call.sendBytes(w.ctx, kindData, p) }

// sendBytes sends p in as many messages as it needs.
func (c *call) sendBytes(ctx context.Context, kind mux.Kind, p []byte) (written int, _ error) {
	for written < len(p) {
		n, err := c.SendSome(ctx, kind, p[written:])
		if err != nil {
			return written, c.translate(err)
		}
		written += n
	}
	return written, nil
}

// sendAll sends r in messages as large as its reads, and then ends the stream.
func (c *call) sendAll(ctx context.Context, r io.Reader) error {
	if _, err := relay.Copy(dataWriter{ctx, c}, r); err != nil {
		return err
	}
	c.CloseSend()
	return nil
}
