package e2b

import (
	"compress/gzip"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"syscall"

	"connectrpc.com/connect"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

// An apiError is one in the form that E2B's clients read.
type apiError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	// isBrief has the client try again.
	isBrief bool
}

func (e *apiError) Error() string { return e.Message }

func refusal(status int, format string, args ...any) *apiError {
	return &apiError{Code: status, Message: fmt.Sprintf(format, args...)}
}

func badRequest(format string, args ...any) error {
	return refusal(http.StatusBadRequest, format, args...)
}

func unsupported(what string) error {
	return refusal(http.StatusNotImplemented, "this server does not support %s", what)
}

// The SDKs look for these words.
var errGone = refusal(http.StatusBadGateway, "The sandbox was not found, or is paused")

// causes are tried in order.
var causes = []struct {
	status int
	code   connect.Code
	errs   []error
}{
	{http.StatusForbidden, connect.CodePermissionDenied, []error{sandbox.ErrRefused, sandbox.ErrOverCeiling, fs.ErrPermission}},
	{http.StatusBadGateway, connect.CodeUnavailable, []error{sandbox.ErrDead, sandbox.ErrClosed}},
	{http.StatusNotFound, connect.CodeNotFound, []error{sandbox.ErrNotFound, sandbox.ErrNoProcess, fs.ErrNotExist}},
	{http.StatusConflict, connect.CodeAlreadyExists, []error{sandbox.ErrExists, fs.ErrExist}},
	{http.StatusConflict, connect.CodeFailedPrecondition, []error{sandbox.ErrInUse, sandbox.ErrIncompatible, sandbox.ErrSecret, sandbox.ErrInputClosed}},
	{http.StatusInsufficientStorage, connect.CodeResourceExhausted, []error{sandbox.ErrNoSpace}},
	{http.StatusRequestEntityTooLarge, connect.CodeResourceExhausted, nil},
	{http.StatusUnauthorized, connect.CodeUnauthenticated, []error{sandbox.ErrUnknownUser}},
	{http.StatusBadRequest, connect.CodeInvalidArgument, []error{
		sandbox.ErrInvalid, egress.ErrInvalid, fs.ErrInvalid, sandbox.ErrCommandNotFound, sandbox.ErrNotExecutable,
		io.ErrUnexpectedEOF, gzip.ErrChecksum, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG,
	}},
	// This follows ErrInvalid, which comes with ErrLimit where no wait would help.
	{http.StatusTooManyRequests, connect.CodeResourceExhausted, []error{sandbox.ErrOverBudget, sandbox.ErrLimit}},
	{http.StatusNotImplemented, connect.CodeUnimplemented, []error{errors.ErrUnsupported, sandbox.ErrNoProvider}},
	{http.StatusGatewayTimeout, connect.CodeDeadlineExceeded, []error{context.DeadlineExceeded}},
	{http.StatusRequestTimeout, connect.CodeDeadlineExceeded, nil},
	{http.StatusServiceUnavailable, connect.CodeCanceled, []error{context.Canceled}},
}

func classify(err error) (*apiError, connect.Code) {
	known, isKnown := errors.AsType[*apiError](err)
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		known, isKnown = refusal(http.StatusRequestEntityTooLarge, "the request is larger than %d bytes", tooLarge.Limit), true
	}
	for _, cause := range causes {
		if isKnown && known.Code == cause.status {
			return known, cause.code
		}
		for _, target := range cause.errs {
			if !isKnown && errors.Is(err, target) {
				return refusal(cause.status, "%v", err), cause.code
			}
		}
	}
	if isKnown {
		return known, connect.CodeUnknown
	}
	return refusal(http.StatusInternalServerError, "%v", err), connect.CodeInternal
}

// isCutOff reports whether it was the server that stopped reading a body.
func isCutOff(err error) bool {
	_, isTooLarge := errors.AsType[*http.MaxBytesError](err)
	_, isRefusal := errors.AsType[*apiError](err)
	return isTooLarge || isRefusal
}

func writeError(w http.ResponseWriter, err error) {
	failure, _ := classify(err)
	if failure.isBrief {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, failure.Code, failure)
}

// conceal keeps from a client what went wrong on the host, since that names the host's paths.
func (s *Server) conceal(err error) error {
	if known, isKnown := errors.AsType[*apiError](err); isKnown {
		return known
	}
	_, namesPath := errors.AsType[*fs.PathError](err)
	if failure, _ := classify(err); !namesPath && failure.Code != http.StatusInternalServerError &&
		!errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) && !errors.Is(err, sandbox.ErrDead) {
		return err
	}
	incident := rand.Text()[:10]
	s.opts.Logger.Error("a request failed", "incident", incident, "error", err)
	return refusal(http.StatusInternalServerError, "the server failed; its log has the cause, as incident %s", incident)
}

// items are encoded one at a time, so that a long list is never in memory whole.
type items []any

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	list, isList := body.(items)
	if !isList {
		_ = encode(w, body) // the client has gone
		return
	}
	fmt.Fprint(w, "[")
	for i, item := range list {
		if i > 0 {
			fmt.Fprint(w, ",")
		}
		if encode(w, item) != nil {
			return
		}
	}
	fmt.Fprintln(w, "]")
}

func encode(w io.Writer, value any) error {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false) // which would let a guest's names grow sixfold
	return encoder.Encode(value)
}
