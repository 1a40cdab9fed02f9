package wasm

import (
	"bufio"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

const (
	// costsDir has a compileCost, as JSON, for each module whose code is in the cache.
	costsDir = "wasm-costs"
	// codeVersion stands for the runtime's settings, by which wazero also files its code. A cost that was recorded
	// under other settings would vouch for code that is not there, and the host would compile it with no limit.
	codeVersion = 2

	// A compilation gets minCompileTime of processor time, and compileTimePerKiB more for the module's size: real
	// programs take about 1 ms for each KiB. maxCompileTime bounds the time by the clock.
	minCompileTime    = 10 * time.Second
	compileTimePerKiB = 30 * time.Millisecond
	maxCompileTime    = 10 * time.Minute

	inProcessRemedy = "set wasm.Options.CompileInProcess if this program cannot be started a second time"
)

var errTooSlow = fmt.Errorf("%w: compiling takes too long for a module of this size", provider.ErrLimit)

// A compileCost is what a worker measured of one module.
type compileCost struct {
	// Peak is the memory that the compilation took. Loading its result takes no more.
	Peak int64 `json:"peak"`
	// Size is the memory that the module takes once it is loaded.
	Size int64 `json:"size"`
	// Code is the file of machine code, under codeDir. It is empty on a processor for which wazero only interprets.
	Code string `json:"code"`
}

// precompile sees that the cache has a module's machine code, and that making it fits in memory.
func (c *compiler) precompile(ctx context.Context, binary []byte, memory *budget) (compileCost, error) {
	digest := sha256.Sum256(binary)
	key := sha256.Sum256(fmt.Appendf(nil, "%s %d %s %x", wazeroVersion(), codeVersion, runtime.GOARCH, digest))
	record := filepath.Join(c.cacheDir, costsDir, fmt.Sprintf("%x.json", key))
	// A worker that had more room was more wasteful, so a peak that does not fit is measured again.
	cost, isCached := c.readCost(record)
	if isCached && cost.Peak <= memory.available() {
		return cost, nil
	}
	err := cache.InDraft(c.cacheDir, func(dir string) error {
		last, err := runWorker(ctx, dir, binary, memory)
		if err != nil {
			return err
		}
		cost = compileCost{Peak: last.Peak, Size: last.Kept}
		return c.publish(dir, record, &cost)
	})
	return cost, err
}

// readCost reads a recorded compileCost. isCached says that the module's code is still in the cache too.
func (c *compiler) readCost(record string) (cost compileCost, isCached bool) {
	text, err := os.ReadFile(record)
	if err != nil || json.Unmarshal(text, &cost) != nil {
		return cost, false
	}
	_, err = os.Stat(filepath.Join(c.cacheDir, codeDir, cost.Code))
	return cost, err == nil
}

// publish moves the code that a worker left in dir to the cache, adds the code to cost, and writes cost to the
// file record.
func (c *compiler) publish(dir, record string, cost *compileCost) error {
	names, err := fs.Glob(os.DirFS(dir), "*/*")
	if err != nil {
		return err
	}
	for _, name := range names {
		info, err := os.Stat(filepath.Join(dir, name))
		if err != nil {
			return err
		}
		cost.Code = name
		cost.Size += info.Size()
		target := filepath.Join(c.cacheDir, codeDir, name)
		if err := os.MkdirAll(filepath.Dir(target), 0o700); err != nil {
			return err
		}
		if err := os.Rename(filepath.Join(dir, name), target); err != nil {
			return err
		}
	}
	text, err := json.Marshal(cost)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(record), 0o700); err != nil {
		return err
	}
	return hostfs.WriteFile(record, text)
}

// runWorker compiles a module into dir, and returns the worker's last report. The worker is charged to memory as it
// grows, and is killed when that is refused, when ctx ends, or when it has taken too long.
func runWorker(ctx context.Context, dir string, binary []byte, memory *budget) (workerReport, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, maxCompileTime, errTooSlow)
	defer cancel()

	cmd, err := workerCommand(ctx, workerJob{
		Dir: dir, ModuleSize: int64(len(binary)), Memory: memory.available(),
		ProcessorTime: minCompileTime + compileTimePerKiB*time.Duration(len(binary)>>10),
	})
	if err != nil {
		return workerReport{}, err
	}
	input, err := cmd.StdinPipe()
	if err != nil {
		return workerReport{}, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return workerReport{}, err
	}
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		if ctx.Err() != nil {
			return workerReport{}, ctx.Err()
		}
		return workerReport{}, fmt.Errorf("cannot start the compiler: %s; %s", err.Error(), inProcessRemedy)
	}
	go input.Write(binary) //nolint:errcheck // a worker that stops reading has ended, and its output says why
	// A process that another package started in the worker could keep the pipe open.
	defer context.AfterFunc(ctx, func() { output.Close() })()

	last, err := followWorker(output, memory)
	if err != nil && errors.Is(context.Cause(ctx), errTooSlow) {
		err = errTooSlow
	} else if err != nil && ctx.Err() != nil {
		err = ctx.Err()
	}
	cancel()
	_ = cmd.Wait() // the reports have said all that matters
	memory.give(last.Peak)
	return last, err
}

// workerCommand returns the command that starts this program again as a worker.
func workerCommand(ctx context.Context, job workerJob) (*exec.Cmd, error) {
	program, err := ownProgram()
	if err != nil {
		return nil, fmt.Errorf("cannot start the compiler: %w; %s", err, inProcessRemedy)
	}
	encoded, err := json.Marshal(job)
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Args = []string{workerName}
	cmd.Env = append(os.Environ(), workerVariable+"="+string(encoded))
	return cmd, nil
}

// ownProgram returns the path of the running executable, unless this package is in a library.
func ownProgram() (string, error) {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			if setting.Key == "-buildmode" && setting.Value != "exe" && setting.Value != "pie" {
				return "", fmt.Errorf("the program was built with -buildmode=%s", setting.Value)
			}
		}
	}
	if runtime.GOOS == "linux" {
		return "/proc/self/exe", nil // this path stays right when an upgrade replaces the file
	}
	return os.Executable()
}

// followWorker reads a worker's reports up to the last. Even with an error, it has charged last.Peak to memory.
func followWorker(output io.Reader, memory *budget) (last workerReport, _ error) {
	firstOutput := "the worker printed nothing"
	var hasStarted, hasOutput bool
	for lines := bufio.NewScanner(output); lines.Scan(); {
		encoded, isReport := strings.CutPrefix(lines.Text(), reportPrefix)
		var report workerReport
		if !isReport || json.Unmarshal([]byte(encoded), &report) != nil {
			if !hasOutput && lines.Text() != "" {
				firstOutput = printable.Line(fmt.Sprintf("%.300s", lines.Text()))
				hasOutput = true
			}
			continue
		}
		hasStarted = true
		if !memory.take(report.Peak - last.Peak) {
			return last, errNoRoom(last.Peak + memory.available())
		}
		last = report
		if last.TooSlow {
			return last, errTooSlow
		}
		if last.Error != "" {
			return last, errors.New(last.Error)
		}
		if last.Done {
			return last, nil
		}
	}
	if !hasStarted {
		return last, fmt.Errorf("the compiler did not start (%s); %s", firstOutput, inProcessRemedy)
	}
	return last, fmt.Errorf("the compiler ended before it was done (%s)", firstOutput)
}
