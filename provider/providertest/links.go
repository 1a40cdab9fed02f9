package providertest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

var linkCases = slices.Concat(
	withPersistence(provider.Filesystem,
		newCase("ALinkLeadsOneWay", linkLeadsOneWay, provider.Egress, provider.Ports),
		newCase("AGroupStartsInOrder", groupStartsInOrder, provider.Egress, provider.Ports),
		newCase("AMemberThatIsRolledBackStaysOne", rolledBackMember, provider.Egress, provider.Ports),
		newCase("AFailedGroupLeavesNothing", failedGroup, provider.Egress, provider.Ports),
		newCase("AFailedGroupSparesOthersVolumes", failedGroupSparesVolumes),
		newCase("AGroupOutlastsAPausedMember", groupWithPausedMember),
	),
	withPersistence(provider.Memory,
		newCase("AGroupIsSavedAsOfOneMoment", groupOfOneMoment, provider.Egress, provider.Ports),
	),
)

// echoOf returns what the guest's `serve` at address answers to "hi".
func (b testSandbox) echoOf(address string) string {
	b.Helper()
	cmd := guest("talk", address)
	cmd.Stdin = strings.NewReader("hi")
	return b.output(cmd)
}

func (b testSandbox) serve(port int) {
	b.Helper()
	_, err := b.Start(b.ctx, guest("serve", fmt.Sprint("127.0.0.1:", port)))
	require.NoError(b, err)
	require.NoError(b, b.WaitForPort(b.ctx, port))
}

// linkLeadsOneWay checks a link within a manager, and then to the same name under another.
func linkLeadsOneWay(e *env) {
	name := "n" + strings.ToLower(rand.Text())
	target := e.create(sandbox.Spec{
		Name: name, Persistence: provider.Filesystem, Require: []provider.Feature{provider.Egress},
	})
	target.serve(7)
	target.serve(8)
	link := egress.Link{Name: name, Alias: "db", Ports: []int{7, 9}}
	b := e.create(sandbox.Spec{Egress: egress.Policy{Links: []egress.Link{link}}})
	b.serve(7)
	assert.Equal(e, "hibye", b.echoOf("db:7"))
	for _, address := range []string{"db:8", "db:9", name + ":7"} {
		assert.Contains(e, b.stderrOfFailure(guest("talk", address)), "refused", address)
	}
	assert.Contains(e, target.stderrOfFailure(guest("talk", "x"+b.Info().ID+":7")), "refused")

	require.NoError(e, target.Pause(e.ctx))
	assert.Contains(e, b.stderrOfFailure(guest("talk", "db:7")), "refused")
	other := e.open(e.T, e.stateDir)
	resumed := e.resume(other, name, sandbox.Spec{})
	resumed.serve(7)
	assert.Equal(e, "hibye", b.echoOf("db:7"))

	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{}))
	assert.Contains(e, b.stderrOfFailure(guest("talk", "db:7")), "refused")
	count := func(log string, matches func(audit.Record) bool) int {
		_, records := e.readLog(e.manager, log)
		return len(slices.DeleteFunc(records, func(r audit.Record) bool { return !matches(r) || r.Port != 7 }))
	}
	require.NoError(e, errors.Join(b.Close(), resumed.Close()))
	isIncoming := func(r audit.Record) bool { return r.Op == "link" && r.Source == b.Info().ID }
	isOutgoing := func(r audit.Record) bool { return r.Host == "db" && r.Verdict == audit.Allowed }
	assert.Equal(e, 2, count(target.Info().Log, isIncoming))
	assert.Equal(e, 3, count(b.Info().Log, isOutgoing))
}

// startGroup starts a group on the suite's engine, and closes it when the case ends.
func (e *env) startGroup(spec sandbox.GroupSpec) (*sandbox.Group, error) {
	spec.Members = slices.Clone(spec.Members)
	for i, m := range spec.Members {
		spec.Members[i].Spec = e.withDefaults(m.Spec)
	}
	g, err := e.manager.StartGroup(e.ctx, spec)
	if err == nil {
		e.Cleanup(func() { assert.NoError(e, g.Close()) })
	}
	return g, err
}

func (e *env) memberOf(g *sandbox.Group, name string) testSandbox {
	return testSandbox{g.Member(name), e, g.Member(name).Files()}
}

// groupStartsInOrder checks that each member waits for the one that it needs, in a fork too, and that a fork's links
// lead to its own members.
func groupStartsInOrder(e *env) {
	toDB := []egress.Link{{Name: "db"}}
	g, err := e.startGroup(sandbox.GroupSpec{Members: []sandbox.Member{
		{Name: "job", Cmd: shell("guest talk db:7 >>/log"), Links: toDB, Needs: []string{"db"}, RunsOnce: true},
		{Name: "db", Cmd: shell("sleep 0.3; exec guest serve :7"), Port: 7},
	}})
	require.NoError(e, err)
	assert.Equal(e, "bye", e.memberOf(g, "job").read("/log"))
	forks, err := g.Fork(e.ctx, 1, sandbox.ForkOptions{})
	require.NoError(e, err)
	defer forks[0].Close()
	require.NoError(e, g.Close())
	job := e.memberOf(forks[0], "job")
	assert.Equal(e, "byebye", job.read("/log"))
	assert.Equal(e, "hibye", job.echoOf("db:7"))
}

// rolledBackMember checks that links lead to and from a member's successor.
func rolledBackMember(e *env) {
	g, err := e.startGroup(sandbox.GroupSpec{Members: []sandbox.Member{
		{Name: "a", Cmd: guest("serve", ":7"), Port: 7, Links: []egress.Link{{Name: "b"}}},
		{Name: "b", Cmd: guest("serve", ":7"), Port: 7, Links: []egress.Link{{Name: "a"}}},
	}})
	require.NoError(e, err)
	next, err := g.Member("a").Rollback(e.ctx, e.memberOf(g, "a").snapshot(sandbox.SnapshotOptions{}))
	require.NoError(e, err)
	require.Same(e, next, g.Member("a"))
	e.memberOf(g, "a").serve(7)
	assert.Equal(e, "hibye", e.memberOf(g, "a").echoOf("b:7"))
	assert.Equal(e, "hibye", e.memberOf(g, "b").echoOf("a:7"))
}

func failedGroup(e *env) {
	name := "n" + strings.ToLower(rand.Text())
	withVolume := sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/data", Volume: name}}}
	_, err := e.startGroup(sandbox.GroupSpec{Name: name, Members: []sandbox.Member{
		{Name: "db", Cmd: guest("serve", ":7"), Port: 7, Spec: withVolume},
		{Name: "web", Cmd: shell("echo no such table >&2; exit 3"), Port: 80, Needs: []string{"db"}},
	}})
	require.Error(e, err)
	assert.Regexp(e, `^member web: .*exit status 3; its last output:\n  no such table$`, err.Error())
	listed, err := e.manager.List(e.ctx, map[string]string{sandbox.GroupLabel: name})
	require.NoError(e, err)
	assert.Empty(e, listed)
	assert.ErrorIs(e, e.manager.RemoveVolume(e.ctx, name), sandbox.ErrNotFound)
}

// failedGroupSparesVolumes has a volume made while a group waits for the budget. That group's failure must leave it.
func failedGroupSparesVolumes(e *env) {
	e = e.withOwnManager(sandbox.Config{Budget: sandbox.Budget{Sandboxes: 1, Memory: sandbox.Unlimited, Wait: true}})
	mount := sandbox.Mount{Path: "/data", Volume: "n" + strings.ToLower(rand.Text())}
	withVolume := sandbox.Spec{Mounts: []sandbox.Mount{mount}}
	first := e.create(sandbox.Spec{})
	failed := make(chan error, 1)
	go func() {
		job := sandbox.Member{Name: "job", Spec: withVolume, Cmd: guest("exit", "1"), RunsOnce: true}
		_, err := e.startGroup(sandbox.GroupSpec{Members: []sandbox.Member{job}})
		failed <- err
	}()
	time.Sleep(300 * time.Millisecond) // if the group has not begun to wait by then, the case only shows less
	require.NoError(e, first.Mount(e.ctx, mount))
	require.NoError(e, first.files.WriteFile(e.ctx, "/data/kept", []byte("yes"), 0o644))
	require.NoError(e, first.Close())
	require.ErrorContains(e, <-failed, "exit status 1")
	assert.Equal(e, "yes", e.create(withVolume).read("/data/kept"))
}

// groupWithPausedMember checks that the others do not wait for a member that has been paused on its own.
func groupWithPausedMember(e *env) {
	idle := guest("hang", "sleep")
	g, err := e.startGroup(sandbox.GroupSpec{
		Name: "n" + strings.ToLower(rand.Text()), Members: []sandbox.Member{{Name: "a", Cmd: idle}, {Name: "b", Cmd: idle}},
	})
	require.NoError(e, err)
	require.NoError(e, g.Member("a").Pause(e.ctx))
	ctx, cancel := context.WithTimeout(e.ctx, 20*time.Second)
	defer cancel()
	assert.ErrorContains(e, g.Pause(ctx), "member a")
	require.NoError(e, ctx.Err())
	assert.Equal(e, "on", e.memberOf(g, "b").output(guest("echo", "on")))
}

// groupOfOneMoment has one member count to itself, and then tell the other. No save may have the other ahead, or behind
// by more than the number that was on its way.
func groupOfOneMoment(e *env) {
	inMemory := sandbox.Spec{Persistence: provider.Memory}
	spec := sandbox.GroupSpec{Name: "n" + strings.ToLower(rand.Text()), Members: []sandbox.Member{
		{Name: "keeper", Spec: inMemory, Cmd: guest("keep", ":7", "/count"), Port: 7},
		{
			Name: "teller", Spec: inMemory, Cmd: guest("tell", "keeper:7", "/count"),
			Links: []egress.Link{{Name: "keeper"}}, Needs: []string{"keeper"},
		},
	}}
	g, err := e.startGroup(spec)
	require.NoError(e, err)
	size := func(b testSandbox) int64 {
		info, _ := b.files.Stat(e.ctx, "/count") // it may not exist yet
		return info.Size
	}
	assertInStep := func(g *sandbox.Group) {
		teller, keeper := e.memberOf(g, "teller"), e.memberOf(g, "keeper")
		before := size(keeper)
		e.eventually("they count on", func() bool { return size(keeper) > before+3 })
		require.NoError(e, g.Command("teller").Kill(e.ctx))
		assert.NotContains(e, keeper.read("/count"), "!", "a number came too early, or was missed")
		assert.InDelta(e, size(teller), size(keeper), 1)
	}
	e.eventually("they count", func() bool { return size(e.memberOf(g, "keeper")) > 3 })
	forks, err := g.Fork(e.ctx, 1, sandbox.ForkOptions{Memory: true})
	require.NoError(e, err)
	defer forks[0].Close()
	require.NoError(e, g.Pause(e.ctx))
	assertInStep(forks[0])
	resumed, err := e.startGroup(spec)
	require.NoError(e, err)
	assertInStep(resumed)
}
