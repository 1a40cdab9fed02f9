package e2b

import (
	"context"
	"regexp"
	"slices"
	"strings"
)

// E2B's API has no field for what a sandbox has lost, and its SDKs drop the fields that they do not
// know. So a loss is told in the two places that they pass on: the sandbox's metadata, for as long
// as the sandbox exists, and the standard error of the next command or cell, once.
const (
	lossesKey = "sandbox.losses"
	// maxLosses bounds the sentences that a record keeps. The newest stay.
	maxLosses = 20
)

// quotedOrPath matches a quoted text, such as a path in the guest, or a path that is not quoted, as the host's are.
var quotedOrPath = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\B/[^\s:;,)]+`)

// withoutHostPaths keeps from a client where the host has its files.
func withoutHostPaths(loss string) string {
	return quotedOrPath.ReplaceAllStringFunc(loss, func(match string) string {
		if strings.HasPrefix(match, `"`) {
			return match
		}
		return "(a path)"
	})
}

// noteLosses adds those that are new to the record. It needs the turn.
func (e *entry) noteLosses(losses []string) {
	next := *e.record.Load()
	var fresh []string
	for _, loss := range losses[:min(len(losses), maxLosses)] {
		told := withoutHostPaths(loss)
		if !slices.Contains(next.Losses, told) && !slices.Contains(fresh, told) {
			e.server.opts.Logger.Warn("a save lacks part of a sandbox", "tenant", e.tenant.name, "sandbox", next.ID, "loss", loss)
			fresh = append(fresh, told)
		}
	}
	if len(fresh) == 0 {
		return
	}
	all := slices.Concat(next.Losses, fresh)
	next.Losses = all[max(0, len(all)-maxLosses):]
	next.UntoldLosses = min(next.UntoldLosses+len(fresh), len(next.Losses))
	e.keep(next)
}

// forgetLosses has noteLosses take some for new again. It needs the turn.
func (e *entry) forgetLosses(losses []string) {
	next := *e.record.Load()
	for _, loss := range losses[:min(len(losses), maxLosses)] {
		i := slices.Index(next.Losses, withoutHostPaths(loss))
		if i >= 0 && i < len(next.Losses)-next.UntoldLosses {
			next.Losses = slices.Delete(slices.Clone(next.Losses), i, i+1)
		}
	}
	e.record.Store(&next)
}

// keep is like update, but serves the record even if it cannot be written, since a full disk is a
// likely cause of the loss that it tells of.
func (e *entry) keep(next record) {
	e.record.Store(&next)
	if err := e.shelf().put(next.ID, next); err != nil {
		e.server.opts.Logger.Warn("a sandbox's record was not written", "sandbox", next.ID, "error", err)
	}
}

// takeUntoldLosses returns the lines for a command's standard error. Most often there are none.
func (e *entry) takeUntoldLosses(ctx context.Context) string {
	if e.record.Load().UntoldLosses == 0 {
		return ""
	}
	var lines strings.Builder
	_ = e.inTurn(ctx, func() error { // or the next command tells of them
		next := *e.record.Load()
		for _, loss := range next.Losses[max(0, len(next.Losses)-max(0, next.UntoldLosses)):] {
			lines.WriteString("sandbox: " + loss + "\n")
		}
		next.UntoldLosses = 0
		e.keep(next)
		return nil
	})
	return lines.String()
}

// shownMetadata is the client's own, with the losses one to a line.
func (r *record) shownMetadata() map[string]string {
	if len(r.Losses) == 0 {
		return r.Metadata
	}
	return merged(r.Metadata, map[string]string{lossesKey: strings.Join(r.Losses, "\n")})
}
