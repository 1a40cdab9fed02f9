package e2b

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"syscall"
	"time"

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
	{http.StatusForbidden, connect.CodePermissionDenied, []error{sandbox.ErrRefused, sandbox.ErrDenied, fs.ErrPermission}},
	{http.StatusBadGateway, connect.CodeUnavailable, []error{sandbox.ErrDead, sandbox.ErrClosed}},
	{http.StatusNotFound, connect.CodeNotFound, []error{sandbox.ErrNotFound, sandbox.ErrNoProcess, fs.ErrNotExist}},
	{http.StatusConflict, connect.CodeAlreadyExists, []error{sandbox.ErrExists, fs.ErrExist}},
	{http.StatusConflict, connect.CodeFailedPrecondition, []error{sandbox.ErrInUse, sandbox.ErrIncompatible, sandbox.ErrSecret, sandbox.ErrInputClosed}},
	{http.StatusInsufficientStorage, connect.CodeResourceExhausted, []error{sandbox.ErrNoSpace}},
	{http.StatusTooManyRequests, connect.CodeResourceExhausted, []error{sandbox.ErrOverBudget}},
	{http.StatusRequestEntityTooLarge, connect.CodeResourceExhausted, []error{sandbox.ErrLimit}},
	{http.StatusUnauthorized, connect.CodeUnauthenticated, []error{sandbox.ErrUnknownUser}},
	{http.StatusBadRequest, connect.CodeInvalidArgument, []error{
		sandbox.ErrInvalid, egress.ErrInvalid, fs.ErrInvalid, sandbox.ErrCommandNotFound, sandbox.ErrNotExecutable,
		io.ErrUnexpectedEOF, gzip.ErrChecksum, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG,
	}},
	{http.StatusNotImplemented, connect.CodeUnimplemented, []error{errors.ErrUnsupported, sandbox.ErrNoProvider}},
	{http.StatusGatewayTimeout, connect.CodeDeadlineExceeded, []error{context.DeadlineExceeded}},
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

func writeError(w http.ResponseWriter, err error) {
	failure, _ := classify(err)
	if failure.isBrief {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, failure.Code, failure)
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has gone
}

// interrupt ends a read or a write that waits for the client.
func interrupt(w http.ResponseWriter) {
	control := http.NewResponseController(w)
	_, _ = control.SetReadDeadline(time.Now()), control.SetWriteDeadline(time.Now()) // not every writer has them
}
