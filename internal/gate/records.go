package gate

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/provider"
)

// This file has the records that decide nothing, but describe the sandbox.

func (g *Gate) noteStart(d description.Sandbox, start Start) {
	run := describeOwner(d)
	run.Sandbox = d.ID
	run.Provider = d.Actual.Provider
	run.Isolation = d.Actual.Isolation.String()
	run.Image = d.Settings.Image
	run.Parent = start.Parent
	limits := limitValues(d.Actual.Limits)
	limits["gpus"] = d.Settings.GPUs
	limits["newPrivileges"] = d.Settings.AllowNewPrivileges
	limits["containers"] = d.Settings.HasContainers()
	run.Limits = nonZero(limits)

	action := audit.Action{Kind: audit.Start, Op: string(start.Step), Snapshot: string(start.Snapshot)}
	action.Env = sortedKeys(d.Settings.Env)
	g.note(audit.Record{Action: action, Run: run})
}

// unownedGap describes the time that a sandbox ran with no owner.
func unownedGap(since, until time.Time) audit.Record {
	const format = "from %s to %s the sandbox had no owner, so no network and no commands; " +
		"the programs that it started itself are not recorded"
	const layout = "2006-01-02T15:04:05.000Z"
	return audit.Record{
		Action: audit.Action{Kind: audit.Gap, Op: audit.Unowned},
		Reason: fmt.Sprintf(format, since.UTC().Format(layout), until.UTC().Format(layout)),
	}
}

// NoteReady records what the engine reported once the guest had started.
func (g *Gate) NoteReady(info provider.Info) {
	if g.log == nil {
		return
	}
	g.log.HideSandboxEnv(info.Env) // which has the image's variables too
	tracing := audit.Tracing(info.Tracing)
	if tracing == (audit.Tracing{}) {
		tracing = audit.Tracing{
			Observer: "nobody", Coverage: "none", Detail: "The engine does not report what commands start.",
		}
	}
	g.note(audit.Record{
		Action: audit.Action{Kind: audit.Ready, Dir: info.Dir, User: info.User},
		Run:    audit.Run{ImageID: info.ImageID, Tracing: tracing},
	})
}

// MoveLog moves a pool member's log to its caller's logs, and records the claim, which the description has.
func (g *Gate) MoveLog(logs Logs) error {
	if g.log == nil {
		return nil
	}
	d := g.description.Get()
	g.watchSecrets(d.Egress)
	g.log.HideSandboxEnv(d.ClaimEnv)
	err := g.log.MoveTo(logs.store)
	action := audit.Action{Kind: audit.Ready, Op: "claim", Env: sortedKeys(d.ClaimEnv)}
	g.note(audit.Record{Action: action, Run: describeOwner(d)})
	return g.explain(err)
}

// NoteLifetime records a change of the lifetime.
func (g *Gate) NoteLifetime(lifetime time.Duration) {
	g.noteSetting("lifetime", audit.Run{Limits: nonZero(map[string]any{"lifetime": lifetime})})
}

// NoteResize records a change of the limits.
func (g *Gate) NoteResize(limits provider.Limits) {
	g.noteSetting("resize", audit.Run{Limits: nonZero(limitValues(limits))})
}

// NotePersistence records a change of what is to last.
func (g *Gate) NotePersistence(level provider.Persistence) {
	run := audit.Run{Name: g.description.Get().Name, Limits: []string{"persistence=" + level.String()}}
	g.noteSetting("persistence", run)
}

func (g *Gate) noteSetting(op string, run audit.Run) {
	g.note(audit.Record{Action: audit.Action{Kind: audit.Setting, Op: op}, Run: run})
}

func (g *Gate) notePolicy(p egress.Policy) {
	rules := audit.Rules{AllowAll: p.AllowAll, Allow: expand(p.Allow, p.Groups), Deny: expand(p.Deny, p.Groups)}
	for _, link := range p.Links {
		ports := strings.ReplaceAll(strings.Trim(fmt.Sprint(link.Ports), "[]"), " ", ",")
		route := fmt.Sprintf("%s:%s=link:%s", cmp.Or(link.Alias, link.Name), cmp.Or(ports, "*"), link.Name)
		rules.Routes = append(rules.Routes, route)
	}
	for _, route := range p.Routes {
		rules.Routes = append(rules.Routes, route.Host+"="+cmp.Or(route.Address, "handler"))
	}
	for _, secret := range p.Secrets {
		for _, rule := range secret.For {
			rules.Secrets = append(rules.Secrets, secret.Name+"@"+rule)
		}
	}
	for _, broker := range p.Brokers {
		binding, _ := broker.Protocol.Bind() // the policy has been checked
		rules.Secrets = append(rules.Secrets, broker.Name+"@"+binding.URL)
	}
	rules.Options = nonZero(map[string]any{
		"inspectAll": p.InspectAll, "strict": p.Strict, "approve": g.opts.Egress.Approve != nil,
		"maxConnections": p.MaxConnections, "maxBytes": p.MaxBytes, "maxTokens": p.MaxTokens,
	})
	g.note(audit.Record{Action: audit.Action{Kind: audit.Policy}, Rules: rules})
}

// expand puts each group's rules in the place of its name.
func expand(rules []string, groups map[string][]string) (all []string) {
	for _, rule := range rules {
		if name, isGroup := strings.CutPrefix(strings.TrimSpace(rule), "@"); isGroup {
			all = append(all, groups[name]...)
		} else {
			all = append(all, rule)
		}
	}
	return all
}

// Observer returns what the engine is to tell of each program that starts.
// It is nil if nothing is recorded, so that the engine need not trace.
func (g *Gate) Observer() func(provider.Sighting) {
	if g.log == nil {
		return nil
	}
	return func(s provider.Sighting) {
		r := audit.Record{
			Action: audit.Action{Kind: audit.Process, Path: s.Path, Args: s.Args, Dir: s.Dir},
			PID:    s.PID, ParentPID: s.Parent, Count: s.Count,
		}
		switch s.Kind {
		case provider.Attempted:
			r.Kind = audit.Attempt
		case provider.Missed:
			r.Kind, r.Op = audit.Gap, audit.Unobserved
			r.Reason = "the engine could not report every process"
		}
		if s.UID != nil {
			r.User = strconv.FormatUint(uint64(*s.UID), 10)
		}
		g.note(r)
	}
}

func describeOwner(d description.Sandbox) audit.Run {
	run := audit.Run{Name: d.Name, Namespace: d.Namespace}
	for _, key := range sortedKeys(d.Settings.Labels) {
		run.Labels = append(run.Labels, key+"="+d.Settings.Labels[key])
	}
	return run
}

func limitValues(l provider.Limits) map[string]any {
	return map[string]any{"memory": l.Memory, "cpus": l.CPUs, "processes": l.Processes, "disk": l.Disk}
}

// nonZero lists, as KEY=VALUE, the values that are not 0 or false.
func nonZero(values map[string]any) (list []string) {
	for _, key := range sortedKeys(values) {
		if text := fmt.Sprint(values[key]); text != "0" && text != "false" {
			list = append(list, key+"="+text)
		}
	}
	return list
}

func sortedKeys[M ~map[string]V, V any](m M) []string { return slices.Sorted(maps.Keys(m)) }

// Octal formats a file's mode for a record. It is empty for zero.
func Octal(mode fs.FileMode) string {
	if mode == 0 {
		return ""
	}
	bits := uint32(mode.Perm())
	for i, special := range []fs.FileMode{fs.ModeSticky, fs.ModeSetgid, fs.ModeSetuid} {
		if mode&special != 0 {
			bits |= 0o1000 << i
		}
	}
	return fmt.Sprintf("%04o", bits)
}

// MountAction describes a mount for a decision.
func MountAction(m description.Mount) audit.Action {
	return audit.Action{Kind: audit.Mount, Path: path.Clean(m.Path), Snapshot: string(m.Snapshot), Volume: m.Volume}
}

// PassMounts decides on the binds and mounts that come with a start or a claim, which fails if one does.
func (g *Gate) PassMounts(ctx context.Context, binds []provider.Bind, mounts []description.Mount) error {
	var actions []audit.Action
	for _, bind := range binds {
		action := audit.Action{Kind: audit.Mount, Op: "bind", Path: bind.Guest, Source: bind.Host, Mode: "read-only"}
		if bind.Writable {
			action.Mode = "writable"
		}
		if bind.Sockets {
			action.Mode += ", with sockets"
		}
		actions = append(actions, action)
	}
	for _, m := range mounts {
		actions = append(actions, MountAction(m))
	}
	if len(actions) == 0 {
		return nil
	}
	_, err := g.Pass(ctx, actions...)
	return err
}
