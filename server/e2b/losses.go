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

// withoutHostPaths returns the text of a loss without the host's paths, which a client must not learn.
func withoutHostPaths(loss string) string {
	return quotedOrPath.ReplaceAllStringFunc(loss, func(match string) string {
		if strings.HasPrefix(match, `"`) {
			return match
		}
		return "(a path)"
	})
}

// recordLossesLocked adds to the record the losses that it does not have yet.
func (e *entry) recordLossesLocked(losses []string) {
	next := *e.record.Load()
	var fresh []string
	for _, loss := range losses[:min(len(losses), maxLosses)] {
		told := withoutHostPaths(loss)
		if !slices.Contains(next.Losses, told) && !slices.Contains(fresh, told) {
			e.server.opts.Logger.Warn("a save lacks part of a sandbox",
				"tenant", e.tenant.name, "sandbox", next.ID, "loss", loss)
			fresh = append(fresh, told)
		}
	}
	if len(fresh) == 0 {
		return
	}
	all := slices.Concat(next.Losses, fresh)
	next.Losses = all[max(0, len(all)-maxLosses):]
	next.UnreportedLosses = min(next.UnreportedLosses+len(fresh), len(next.Losses))
	e.storeRecordLocked(next)
}

// dropToldLossesLocked removes from the record those of losses that a command has shown already, so that
// recordLossesLocked takes them for new.
func (e *entry) dropToldLossesLocked(losses []string) {
	next := *e.record.Load()
	for _, loss := range losses[:min(len(losses), maxLosses)] {
		i := slices.Index(next.Losses, withoutHostPaths(loss))
		if i >= 0 && i < len(next.Losses)-next.UnreportedLosses {
			next.Losses = slices.Delete(slices.Clone(next.Losses), i, i+1)
		}
	}
	e.record.Store(&next)
}

// storeRecordLocked is like updateLocked, but serves the new record even if it cannot be written, since a
// full disk is a likely cause of the loss that the record tells of.
func (e *entry) storeRecordLocked(next record) {
	e.record.Store(&next)
	if err := e.recordStore().put(next.ID, next); err != nil {
		e.server.opts.Logger.Warn("a sandbox's record was not written", "sandbox", next.ID, "error", err)
	}
}

// takeUnreportedLosses returns the losses that no command has shown yet, as lines for a command's standard
// error, and marks them as shown. Most often there are none.
func (e *entry) takeUnreportedLosses(ctx context.Context) string {
	if e.record.Load().UnreportedLosses == 0 {
		return ""
	}
	var lines strings.Builder
	_ = e.withLock(ctx, func(*instance) error { // if this fails, the next command shows the losses
		next := *e.record.Load()
		for _, loss := range next.Losses[max(0, len(next.Losses)-max(0, next.UnreportedLosses)):] {
			lines.WriteString("sandbox: " + loss + "\n")
		}
		next.UnreportedLosses = 0
		e.storeRecordLocked(next)
		return nil
	})
	return lines.String()
}

// shownMetadata returns the client's own metadata, with the losses added under lossesKey, one to a line.
func (r *record) shownMetadata() map[string]string {
	if len(r.Losses) == 0 {
		return r.Metadata
	}
	return merged(r.Metadata, map[string]string{lossesKey: strings.Join(r.Losses, "\n")})
}
