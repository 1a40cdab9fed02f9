package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
)

const (
	maxLogEntries = 1000
	maxLogMessage = 1024
)

// A sandboxLogEntry is one line of what E2B calls a sandbox's logs. Each is made from a record of its audit log.
type sandboxLogEntry struct {
	Timestamp time.Time         `json:"timestamp"`
	Level     string            `json:"level"`
	Message   string            `json:"message"`
	Fields    map[string]string `json:"fields"`
}

// logs serves GET /v2/sandboxes/{id}/logs.
func (*Server) logs(r *http.Request, e *entry) (reply, error) {
	entries, err := e.readLog(r, "cursor")
	return reply{status: http.StatusOK, body: map[string]any{"logs": entries}}, err
}

// logsAsLines serves GET /sandboxes/{id}/logs.
func (*Server) logsAsLines(r *http.Request, e *entry) (reply, error) {
	entries, err := e.readLog(r, "start")
	lines := []map[string]any{}
	for _, entry := range entries {
		lines = append(lines, map[string]any{"timestamp": entry.Timestamp, "line": entry.Message})
	}
	return reply{status: http.StatusOK, body: map[string]any{"logs": lines, "logEntries": entries}}, err
}

// readLog returns the entries that a request asks for. timeParameter names the one that has their first time.
func (e *entry) readLog(r *http.Request, timeParameter string) ([]sandboxLogEntry, error) {
	query := r.URL.Query()
	isBackward := query.Get("direction") == "backward"
	from, fromErr := strconv.ParseInt(cmp.Or(query.Get(timeParameter), "0"), 10, 64)
	limit, limitErr := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxLogEntries)))
	if fromErr != nil || limitErr != nil || limit < 0 || limit > maxLogEntries {
		return nil, badRequest("%s is in milliseconds since 1970, and limit is at most %d", timeParameter, maxLogEntries)
	}
	entries := []sandboxLogEntry{}
	err := e.eachRecord(r.Context(), func(record audit.Record) {
		entry, isShown := logEntryOf(record)
		at := record.Time.UnixMilli()
		switch {
		case !isShown, !strings.Contains(entry.Message, query.Get("search")):
		case query.Get("level") == "error", query.Get("level") == "warn" && entry.Level != "warn":
		case isBackward && (from == 0 || at <= from):
			entries = append(entries, entry)
			entries = entries[max(0, len(entries)-limit):]
		case !isBackward && at >= from && len(entries) < limit:
			entries = append(entries, entry)
		}
	})
	if isBackward {
		slices.Reverse(entries)
	}
	return entries, err
}

// eachRecord reads the whole of the sandbox's audit log. That takes the place of one of the tenant's listings.
func (e *entry) eachRecord(ctx context.Context, visit func(audit.Record)) error {
	select {
	case e.tenant.listings <- struct{}{}:
		defer func() { <-e.tenant.listings }()
	case <-ctx.Done():
		return ctx.Err()
	}
	id, err := e.logID(ctx)
	if id == "" {
		return err
	}
	store, err := e.tenant.manager.Audit()
	if err != nil {
		return err
	}
	bundle, exported := io.Pipe()
	defer bundle.Close()
	go func() { exported.CloseWithError(store.Export(ctx, id, exported)) }()
	_, err = audit.Read(bundle, audit.Trust{}, func(record audit.Record) error {
		visit(record)
		return nil
	})
	if errors.Is(err, sandbox.ErrNotFound) { // the log has expired
		return nil
	}
	return err
}

// logID returns the id of the sandbox's audit log, or "" if it has none.
func (e *entry) logID(ctx context.Context) (string, error) {
	if inst := e.liveInstance(); inst != nil {
		return inst.Info().Log, nil
	}
	listed, err := e.tenant.manager.List(ctx, nil)
	name := e.record.Load().ID
	if i := slices.IndexFunc(listed, func(l sandbox.Listing) bool { return l.Name == name }); i >= 0 {
		return listed[i].Log, nil
	}
	return "", err
}

// logEntryOf words a record for the client. It shows none that could tell of the host, as a mount's does.
func logEntryOf(r audit.Record) (_ sandboxLogEntry, isShown bool) {
	entry := sandboxLogEntry{Timestamp: r.Time.UTC(), Level: "info", Fields: map[string]string{"kind": string(r.Kind)}}
	switch {
	case r.Kind == audit.Start:
		entry.Message = "the sandbox started"
	case r.Kind == audit.End:
		entry.Message = "the sandbox stopped"
	case r.Kind == audit.Command && len(r.Args) > 0:
		entry.Message = "command: " + strings.Join(asAsked(r.Args), " ")
	case r.Kind == audit.Done && r.Outcome.ExitCode != nil:
		entry.Message = fmt.Sprintf("a command exited with status %d", *r.Outcome.ExitCode)
	case r.Kind == audit.Connection:
		entry.Message = fmt.Sprintf("connection to %s:%d", r.Host, r.Port)
	default:
		return entry, false
	}
	if r.Verdict == audit.Denied {
		entry.Level = "warn"
		entry.Message = "denied " + entry.Message
	}
	entry.Message = fmt.Sprintf("%.*s", maxLogMessage, entry.Message)
	return entry, true
}
