package e2b

import (
	"compress/gzip"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"connectrpc.com/connect"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

// An apiError is an error in the form that E2B's clients read.
type apiError struct {
	Code    int    `json:"code"`
	Message string `json:"message"`
	// isBrief tells the client to try again shortly.
	isTemporary bool
}

func (e *apiError) Error() string { return e.Message }

// statusError returns an error that a client gets with that HTTP status.
func statusError(status int, format string, args ...any) *apiError {
	return &apiError{Code: status, Message: fmt.Sprintf(format, args...)}
}

func badRequest(format string, args ...any) error {
	return statusError(http.StatusBadRequest, format, args...)
}

func unsupported(what string) error {
	return statusError(http.StatusNotImplemented, "this server does not support %s", what)
}

// errGone is the answer for a sandbox that cannot be reached. The SDKs look for these words.
var errGone = statusError(http.StatusBadGateway, "The sandbox was not found, or is paused")

// causes gives the HTTP status and the Connect code for each of the library's errors. The first match is used.
// A row without errors gives the code for an apiError of that status.
var causes = []struct {
	status int
	code   connect.Code
	errs   []error
}{
	{http.StatusForbidden, connect.CodePermissionDenied, []error{
		sandbox.ErrRefused, sandbox.ErrOverCeiling, fs.ErrPermission,
	}},
	{http.StatusBadGateway, connect.CodeUnavailable, []error{sandbox.ErrDead, sandbox.ErrClosed}},
	{http.StatusNotFound, connect.CodeNotFound, []error{sandbox.ErrNotFound, sandbox.ErrNoProcess, fs.ErrNotExist}},
	{http.StatusConflict, connect.CodeAlreadyExists, []error{sandbox.ErrExists, fs.ErrExist}},
	{http.StatusConflict, connect.CodeFailedPrecondition, []error{
		sandbox.ErrInUse, sandbox.ErrIncompatible, sandbox.ErrSecret, sandbox.ErrInputClosed,
	}},
	{http.StatusInsufficientStorage, connect.CodeResourceExhausted, []error{sandbox.ErrNoSpace}},
	{http.StatusRequestEntityTooLarge, connect.CodeResourceExhausted, nil},
	{http.StatusUnauthorized, connect.CodeUnauthenticated, []error{sandbox.ErrUnknownUser}},
	{http.StatusBadRequest, connect.CodeInvalidArgument, []error{
		sandbox.ErrInvalid, egress.ErrInvalid, fs.ErrInvalid, sandbox.ErrCommandNotFound, sandbox.ErrNotExecutable,
		io.ErrUnexpectedEOF, gzip.ErrChecksum, syscall.EISDIR, syscall.ENOTDIR, syscall.ELOOP, syscall.ENAMETOOLONG,
	}},
	// This row follows that of ErrInvalid, since an ErrLimit that no wait would cure matches ErrInvalid too.
	{http.StatusTooManyRequests, connect.CodeResourceExhausted, []error{sandbox.ErrOverBudget, sandbox.ErrLimit}},
	{http.StatusNotImplemented, connect.CodeUnimplemented, []error{errors.ErrUnsupported, sandbox.ErrNoProvider}},
	{http.StatusGatewayTimeout, connect.CodeDeadlineExceeded, []error{context.DeadlineExceeded}},
	{http.StatusRequestTimeout, connect.CodeDeadlineExceeded, nil},
	{http.StatusServiceUnavailable, connect.CodeCanceled, []error{context.Canceled}},
}

// classify returns err in the form that clients read, and the code that a Connect procedure gives for it.
func classify(err error) (*apiError, connect.Code) {
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		err = statusError(http.StatusRequestEntityTooLarge, "the request is larger than %d bytes", tooLarge.Limit)
	}
	if known, ok := errors.AsType[*apiError](err); ok {
		return known, codeOf(known.Code)
	}
	for _, cause := range causes {
		if slices.ContainsFunc(cause.errs, func(target error) bool { return errors.Is(err, target) }) {
			return statusError(cause.status, "%s", messageOf(err)), cause.code
		}
	}
	return statusError(http.StatusInternalServerError, "%s", messageOf(err)), connect.CodeInternal
}

// codeOf returns the Connect code for an HTTP status.
func codeOf(status int) connect.Code {
	for _, cause := range causes {
		if cause.status == status {
			return cause.code
		}
	}
	return connect.CodeUnknown
}

// libraryPrefix matches the prefix of the library's sentinel errors, at the start of any clause of a message.
var libraryPrefix = regexp.MustCompile(`(?m)(^|[:;,] )(?:sandbox: |interpreter: )+`)

// withSubject rewords the sentinels whose only subject is their prefix.
var withSubject = strings.NewReplacer(
	"sandbox: died", "the sandbox died",
	"sandbox: closed", "the sandbox is closed",
)

// messageOf returns the text of err for a client, to which the name of a Go package means nothing.
func messageOf(err error) string {
	return libraryPrefix.ReplaceAllString(withSubject.Replace(err.Error()), "$1")
}

// isBodyRefused reports whether err means that the server itself stopped reading a body.
func isBodyRefused(err error) bool {
	_, isTooLarge := errors.AsType[*http.MaxBytesError](err)
	_, isRefusal := errors.AsType[*apiError](err)
	return isTooLarge || isRefusal
}

// writeError sends err as the answer of a route that is not a Connect procedure.
func writeError(w http.ResponseWriter, err error) {
	failure, _ := classify(err)
	if failure.isTemporary {
		w.Header().Set("Retry-After", "1")
	}
	writeJSON(w, failure.Code, failure)
}

// hideHostError logs an error that may name the host's paths, and returns in its place an error that only
// refers to the log. Any other error is returned for the client to see.
func (s *Server) hideHostError(err error) error {
	if known, isKnown := errors.AsType[*apiError](err); isKnown {
		return known
	}
	if !isHostError(err) {
		return err
	}
	incident := rand.Text()[:10]
	s.opts.Logger.Error("a request failed", "incident", incident, "error", err)
	return statusError(http.StatusInternalServerError,
		"the server failed; its log has the cause, as incident %s", incident)
}

// isHostError reports whether err is about the host, and not about the client's request.
func isHostError(err error) bool {
	_, namesPath := errors.AsType[*fs.PathError](err)
	failure, _ := classify(err)
	return namesPath || failure.Code == http.StatusInternalServerError ||
		errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || errors.Is(err, sandbox.ErrDead)
}

// isNotFound reports whether a client would get the status 404 for err, from the server itself.
func isNotFound(err error) bool {
	failure, ok := errors.AsType[*apiError](err)
	return ok && failure.Code == http.StatusNotFound
}

func notFound(id string) error {
	return statusError(http.StatusNotFound, "sandbox %.64q was not found", id)
}
