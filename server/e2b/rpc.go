package e2b

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"connectrpc.com/connect"

	"github.com/sandbox/sandbox"
)

// The SDKs use only Connect's JSON, so the messages are plain structs, and nothing is generated.

type jsonCodec struct{ name string }

func (c jsonCodec) Name() string                        { return c.name }
func (jsonCodec) Unmarshal(text []byte, into any) error { return decode(bytes.NewReader(text), into) }

func (jsonCodec) Marshal(message any) ([]byte, error) {
	var text bytes.Buffer
	err := encode(&text, message)
	return text.Bytes(), err
}

var rpcOptions = connect.WithHandlerOptions(
	connect.WithCodec(jsonCodec{"json"}), connect.WithCodec(jsonCodec{"json; charset=utf-8"}), connect.WithReadMaxBytes(maxBody),
)

type empty struct{}

// A service has a handler for each method.
type service map[string]func(procedure string) *connect.Handler

// A call is one request to a guest, as one of its users.
type call struct {
	*guest
	// user is empty for the sandbox's own.
	user string
}

type callKey struct{}

func isProcedure(r *http.Request) bool {
	return strings.HasPrefix(r.URL.Path, "/process.Process/") || strings.HasPrefix(r.URL.Path, "/filesystem.Filesystem/")
}

func procedures(methods service) guestHandler {
	handlers := map[string]*connect.Handler{}
	for name, build := range methods {
		handlers[name] = build("/e2b/" + name)
	}
	return func(w http.ResponseWriter, r *http.Request, g *guest) error {
		method := r.URL.Path[strings.LastIndexByte(r.URL.Path, '/')+1:]
		handler := handlers[method]
		if handler == nil {
			_, err := unknownRoute(r, nil)
			return err
		}
		if method == "ListDir" {
			select {
			case g.tenant.listings <- struct{}{}:
				defer func() { <-g.tenant.listings }()
			case <-r.Context().Done():
				return r.Context().Err()
			}
		}
		user, _, _ := r.BasicAuth() // it is no credential
		handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, call{g, user})))
		return nil
	}
}

func asProcedureError(err error) error {
	if _, is := errors.AsType[*connect.Error](err); is || err == nil {
		return err
	}
	failure, code := classify(err)
	return connect.NewError(code, failure)
}

func writeProcedureError(w http.ResponseWriter, err error) {
	failure, code := classify(err)
	if failure.isBrief {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, failure.Code, map[string]any{"code": code, "message": failure.Message})
}

func unary[Request, Response any](answer func(call, context.Context, *Request) (Response, error)) func(string) *connect.Handler {
	return func(procedure string) *connect.Handler {
		return connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, request *Request) (*Response, error) {
			response, err := answer(ctx.Value(callKey{}).(call), ctx, request)
			return &response, asProcedureError(err)
		}, rpcOptions)
	}
}

// A stream may be sent on by several goroutines.
type stream[Response any] struct {
	mu sync.Mutex
	to *connect.ServerStream[Response]
	// hasBegun keeps a keepalive from coming first.
	hasBegun bool
	// hasEnded keeps a late send from using the response once the handler has returned.
	hasEnded bool
}

func (s *stream[Response]) send(message Response) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hasEnded {
		return net.ErrClosed
	}
	s.hasBegun = true
	return s.to.Send(&message)
}

// end waits for a send that is in progress, and refuses all later ones.
func (s *stream[Response]) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hasEnded = true
}

func (s *stream[Response]) keepAlive(ctx context.Context, header http.Header, message Response) {
	seconds, err := strconv.ParseUint(header.Get("Keepalive-Ping-Interval"), 10, 16)
	if err != nil || seconds == 0 {
		seconds = 50
	}
	for ticks := time.Tick(time.Duration(seconds) * time.Second); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			if s.mu.Lock(); s.hasBegun {
				_ = s.to.Send(&message) // ctx ends with the client
			}
			s.mu.Unlock()
		}
	}
}

func streaming[Request, Response any](keepalive Response, answer func(call, context.Context, *Request, *stream[Response]) error) func(string) *connect.Handler {
	return func(procedure string) *connect.Handler {
		return connect.NewServerStreamHandler(procedure, func(ctx context.Context, request *connect.Request[Request], to *connect.ServerStream[Response]) error {
			out := &stream[Response]{to: to}
			defer out.end()
			var pinging sync.WaitGroup
			defer pinging.Wait()
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			pinging.Go(func() { out.keepAlive(ctx, request.Header(), keepalive) })
			err := answer(ctx.Value(callKey{}).(call), ctx, request.Msg, out)
			if errors.Is(err, sandbox.ErrClosed) || errors.Is(err, sandbox.ErrDead) {
				panic(http.ErrAbortHandler) // a client asks whether the sandbox has gone only if the connection breaks
			}
			return asProcedureError(err)
		}, rpcOptions)
	}
}
