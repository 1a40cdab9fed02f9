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

// A jsonCodec encodes plain structs for Connect. The SDKs use only Connect's JSON, so no code is generated.
type jsonCodec struct{ name string }

func (c jsonCodec) Name() string { return c.name }

func (jsonCodec) Unmarshal(text []byte, into any) error { return decode(bytes.NewReader(text), into) }

func (jsonCodec) Marshal(message any) ([]byte, error) {
	var text bytes.Buffer
	err := encode(&text, message)
	return text.Bytes(), err
}

var rpcOptions = connect.WithHandlerOptions(
	connect.WithCodec(jsonCodec{"json"}),
	connect.WithCodec(jsonCodec{"json; charset=utf-8"}),
	connect.WithReadMaxBytes(maxBody),
)

// empty is a message without fields.
type empty struct{}

// A service maps the name of each procedure to the function that makes its handler.
type service map[string]handlerMaker

// A handlerMaker makes the handler of a procedure, given the procedure's path.
type handlerMaker func(procedure string) *connect.Handler

// A call is one request to a running sandbox, made as one of the guest's users.
type call struct {
	*instance
	// user is empty for the sandbox's default user.
	user string
}

// callKey finds the call in a procedure's context.
type callKey struct{}

func callOf(ctx context.Context) call { return ctx.Value(callKey{}).(call) }

// isProcedure reports whether r is for a Connect procedure, whose errors have a form of their own.
func isProcedure(r *http.Request) bool {
	return strings.HasPrefix(r.URL.Path, "/process.Process/") ||
		strings.HasPrefix(r.URL.Path, "/filesystem.Filesystem/")
}

// procedures returns a handler that passes each request to the procedure that its path ends in.
func procedures(methods service) instanceHandler {
	handlers := map[string]*connect.Handler{}
	for name, build := range methods {
		handlers[name] = build("/e2b/" + name)
	}
	return func(w http.ResponseWriter, r *http.Request, inst *instance) error {
		method := r.URL.Path[strings.LastIndexByte(r.URL.Path, '/')+1:]
		handler := handlers[method]
		if handler == nil {
			_, err := unknownRoute(r, nil)
			return err
		}
		if method == "ListDir" { // a listing is in memory whole, so only a few run at once
			select {
			case inst.tenant.listings <- struct{}{}:
				defer func() { <-inst.tenant.listings }()
			case <-r.Context().Done():
				return r.Context().Err()
			}
		}
		user, _, _ := r.BasicAuth() // this only chooses the user, and is no credential
		handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, call{inst, user})))
		return nil
	}
}

// asProcedureError gives err its Connect code, unless err has one or is nil.
func asProcedureError(err error) error {
	if _, is := errors.AsType[*connect.Error](err); is || err == nil {
		return err
	}
	failure, code := classify(err)
	return connect.NewError(code, failure)
}

// writeProcedureError sends err as a procedure's answer, for a request that did not reach its procedure.
func writeProcedureError(w http.ResponseWriter, err error) {
	failure, code := classify(err)
	if failure.isTemporary {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, failure.Code, map[string]any{"code": code, "message": failure.Message})
}

// unary makes a procedure that has one request and one response.
func unary[Request, Response any](answer func(call, context.Context, *Request) (Response, error)) handlerMaker {
	handle := func(ctx context.Context, request *Request) (*Response, error) {
		response, err := answer(callOf(ctx), ctx, request)
		return &response, asProcedureError(err)
	}
	return func(procedure string) *connect.Handler {
		return connect.NewUnaryHandlerSimple(procedure, handle, rpcOptions)
	}
}

// A stream is the responses of a streaming procedure. Several goroutines may send on it.
type stream[Response any] struct {
	// mu guards the fields below, and is held during a send.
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

// keepAlive sends message at the interval that the client's header asks for, until ctx ends.
func (s *stream[Response]) keepAlive(ctx context.Context, header http.Header, message Response) {
	seconds, err := strconv.ParseUint(header.Get("Keepalive-Ping-Interval"), 10, 16)
	if err != nil || seconds == 0 {
		seconds = 50
	}
	ticks := time.Tick(time.Duration(seconds) * time.Second)
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			s.mu.Lock()
			if s.hasBegun {
				_ = s.to.Send(&message) // ctx ends with the client
			}
			s.mu.Unlock()
		}
	}
}

// streaming makes a procedure that has one request and a stream of responses, among which keepalive is sent.
func streaming[Request, Response any](
	keepalive Response, answer func(call, context.Context, *Request, *stream[Response]) error,
) handlerMaker {
	handle := func(ctx context.Context, request *connect.Request[Request], to *connect.ServerStream[Response]) error {
		out := &stream[Response]{to: to}
		defer out.end()
		var pinging sync.WaitGroup
		defer pinging.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		pinging.Go(func() { out.keepAlive(ctx, request.Header(), keepalive) })
		err := answer(callOf(ctx), ctx, request.Msg, out)
		if errors.Is(err, sandbox.ErrClosed) || errors.Is(err, sandbox.ErrDead) {
			panic(http.ErrAbortHandler) // a client asks whether the sandbox has gone only if the connection breaks
		}
		return asProcedureError(err)
	}
	return func(procedure string) *connect.Handler {
		return connect.NewServerStreamHandler(procedure, handle, rpcOptions)
	}
}
