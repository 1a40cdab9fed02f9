//go:build soak

package soak

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

// absent stands for the checksum of a file that does not exist.
const absent = "absent"

// files are those that each name has, in its root and in its volume.
var files = []string{"/a", "/b", "/c", "/v/a", "/v/b", "/v/c"}

// An owner runs cycles, and prints what it does for the test to check.
type owner struct {
	*testing.T
	schedule
	manager *sandbox.Manager
	disk    testenv.Disk
	image   string
}

func runAsOwner(t *testing.T, ownerArgs []string) {
	first, err := strconv.Atoi(ownerArgs[2])
	require.NoError(t, err)
	o := owner{T: t, schedule: scheduleFromEnvironment(t), disk: testenv.Disk{Dir: ownerArgs[0]}, image: ownerArgs[1]}
	o.manager = open(t, stateDirOn(o.disk))
	defer o.manager.Close()
	for _, r := range o.manager.Recovered() {
		fmt.Println(map[bool]string{true: "latest", false: "last-save"}[r.Latest])
	}
	_, err = o.manager.Providers(t.Context())
	require.NoError(t, err)
	baseline := countOwn()
	pooled := sandbox.Spec{Isolation: sandbox.Container, Image: o.image, Limits: limits}
	pool, err := o.manager.NewPool(t.Context(), sandbox.PoolConfig{Min: 1, Spec: pooled})
	require.NoError(t, err)
	for cycle := first; cycle < o.cycles; cycle++ {
		fmt.Println("begin", cycle)
		if sb, err := pool.Claim(t.Context(), sandbox.Claim{}); err == nil {
			sb.Close()
		}
		err := o.runCycle(cycle)
		awaitPermit(t)
		if err == nil {
			fmt.Println("saved", cycle)
			continue
		}
		fmt.Printf("failed %d %.300q\n", cycle, err)
		for _, never := range []error{sandbox.ErrInUse, snapshot.ErrCorrupt, sandbox.ErrOverBudget} {
			require.NotErrorIs(t, err, never)
		}
	}
	require.NoError(t, pool.Close())
	settles(t, baseline, countOwn)
}

// awaitPermit waits until the test has injected the cycle's fault, so that no fault strikes a later cycle.
func awaitPermit(t *testing.T) {
	_, err := os.Stdin.Read(make([]byte, 1))
	require.NoError(t, err)
}

// runCycle reads all the files of a name and its volume, and then replaces some.
func (o owner) runCycle(cycle int) error {
	name := nameOf(cycle % nameCount)
	spec := sandbox.Spec{
		Name: name, Persistence: sandbox.Filesystem, Image: o.image, Limits: limits,
		Mounts:    []sandbox.Mount{{Path: "/v", Volume: name}},
		Isolation: []sandbox.Isolation{sandbox.Container, sandbox.UserKernel, sandbox.Container}[cycle%3],
	}
	sb, err := o.manager.Resume(o.Context(), name, spec)
	if errors.Is(err, sandbox.ErrNotFound) {
		sb, err = o.manager.Create(o.Context(), spec)
	}
	if err != nil {
		return err
	}
	defer o.disk.Free(o.T)
	defer sb.Close()
	for _, loss := range sb.Info().Losses {
		fmt.Println("loss", cycle, loss)
	}
	if err := o.readAll(sb, cycle); err != nil {
		return err
	}

	f, random := o.at(cycle)
	const writes = 4
	faultAt := random.IntN(writes)
	for i, n := range random.Perm(len(files))[:writes] {
		// A disk that fails may lose what was not synced, and says so.
		if err := o.write(sb, cycle, files[n], random, f == fillHostsDisk); err != nil {
			return err
		}
		switch {
		case i == faultAt && f == fillHostsDisk:
			o.disk.Fill(o.T, int64(random.IntN(256<<10)))
		case i == faultAt && f == exhaustMemory:
			o.exhaustMemory(sb, random)
		}
	}
	if random.IntN(2) == 0 {
		o.disk.Free(o.T)
	}
	return sb.Pause(o.Context())
}

func (o owner) readAll(sb sandbox.Sandbox, cycle int) error {
	for _, path := range files {
		data, err := sb.Files().ReadFile(o.Context(), path)
		sum := fmt.Sprintf("%x", sha256.Sum256(data))
		if errors.Is(err, fs.ErrNotExist) && sb.Err() == nil {
			sum = absent
		} else if err != nil {
			return err
		}
		fmt.Println("found", cycle, sb.Info().Name+path, sum)
	}
	return nil
}

// write has a command replace a file. The command's success acknowledges the write.
func (o owner) write(sb sandbox.Sandbox, cycle int, path string, random *rand.Rand, withSync bool) error {
	data := make([]byte, 1+random.IntN(256<<10))
	for i := range data {
		data[i] = byte(random.Uint32())
	}
	// The length is checked, since input that ends early looks like the end of the file.
	script := `cat >$0.new && [ $(wc -c <$0.new) = $1 ] && mv $0.new $0`
	if withSync {
		script = `dd of=$0.new bs=64k conv=fsync && [ $(wc -c <$0.new) = $1 ] && mv $0.new $0 && sync $0 ${0%/*}/.`
	}
	cmd := shell(script)
	cmd.Args, cmd.Stdin = append(cmd.Args, path, strconv.Itoa(len(data))), bytes.NewReader(data)
	file, sum := sb.Info().Name+path, fmt.Sprintf("%x", sha256.Sum256(data))

	fmt.Println("writing", cycle, file, sum)
	result, err := sb.Exec(o.Context(), cmd)
	if err != nil || result.ExitCode != 0 {
		return errors.Join(err, fmt.Errorf("exit status %d", result.ExitCode))
	}
	fmt.Println("wrote", cycle, file, sum)
	return nil
}

// exhaustMemory grows little by little, or in one system call, which can take gVisor with it.
func (o owner) exhaustMemory(sb sandbox.Sandbox, random *rand.Rand) {
	scripts := []string{"tail /dev/zero", "dd if=/dev/urandom of=/dev/null bs=900M count=1"}
	result, err := sb.Exec(o.Context(), shell(scripts[random.IntN(len(scripts))]))
	require.True(o, err != nil || result.ExitCode != 0, "the memory limit did not hold")
}
