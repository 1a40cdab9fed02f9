package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sandbox/sandbox"
)

// jobLabel marks the commands of start_job, so that the model can name no other.
const jobLabel = "tools job"

// catchUpInterval is how often job_output looks whether it has all that was printed.
const catchUpInterval = 10 * time.Millisecond

type startInput struct {
	Command string `json:"command" jsonschema:"a script for bash, or for sh where there is no bash"`
	Dir     string `json:"dir,omitempty" jsonschema:"the directory to run it in"`
}

// startJob is the tool start_job.
func startJob(ctx context.Context, sb sandbox.Sandbox, in startInput, r *reply) error {
	// A command that exits with no reader stays listed, with its output. So the script waits until this one has left.
	cmd := sandbox.Cmd{Dir: in.Dir, Label: jobLabel, OpenStdin: true}
	p, err := inNewShell(ctx, "read -r _; "+in.Command, cmd, sb.Start)
	if err != nil {
		return err
	}
	p.Detach()
	if err := p.CloseInput(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	r.note("Started job %d.", p.ID())
	return nil
}

// findJob fails unless start_job has given out that number, and the job's end has not been reported.
func findJob(ctx context.Context, sb sandbox.Sandbox, number int) (sandbox.ProcessInfo, error) {
	commands, err := sb.Processes(ctx)
	if err != nil {
		return sandbox.ProcessInfo{}, err
	}
	var known []sandbox.ProcessID
	for _, c := range commands {
		if c.Label == jobLabel && c.ID == sandbox.ProcessID(number) {
			return c, nil
		}
		if c.Label == jobLabel {
			known = append(known, c.ID)
		}
	}
	return sandbox.ProcessInfo{}, fmt.Errorf("there is no job %d; the jobs are %v", number, known)
}

type outputInput struct {
	Job  int     `json:"job" jsonschema:"a number that start_job gave"`
	Wait float64 `json:"wait_seconds,omitempty" jsonschema:"how long to wait for it to end first"`
}

// jobOutput is the tool job_output.
func (s *Set) jobOutput(ctx context.Context, sb sandbox.Sandbox, in outputInput, r *reply) error {
	if most := s.opts.MaxTimeout.Seconds(); in.Wait < 0 || in.Wait > most {
		return fmt.Errorf("wait_seconds must be from 0 to %g", most)
	}
	ctx, cancel := context.WithTimeout(ctx, s.opts.MaxTimeout+fileTimeout)
	defer cancel()
	job, err := findJob(ctx, sb, in.Job)
	if err != nil {
		return err
	}
	s.mu.Lock()
	shown := s.jobs[job.ID]
	s.mu.Unlock()
	p, err := sb.Attach(ctx, job.ID, sandbox.AttachOptions{Offset: shown, MaxCapture: r.room})
	if err != nil {
		return err
	}
	follow(ctx, p, job, time.Duration(in.Wait*float64(time.Second)))
	p.Detach()
	result, err := p.Wait(ctx)
	isRunning := errors.Is(err, sandbox.ErrDetached)
	if err != nil && !isRunning {
		return err
	}
	r.addOutput(result)
	got := int64(len(result.Stdout)+len(result.Stderr)) + result.StdoutDropped + result.StderrDropped
	if missed := p.Offset() - shown - got; missed > 0 {
		r.note("%d earlier bytes of its output are no longer kept.", missed)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if isRunning {
		s.jobs[job.ID] = p.Offset()
		r.note("Job %d is running.", job.ID)
	} else {
		delete(s.jobs, job.ID)
		r.addExit(sb, result.Exit, 0)
	}
	return nil
}

// follow returns once p has ended, or else once wait has passed and all that job was listed with has come.
func follow(ctx context.Context, p *sandbox.Process, job sandbox.ProcessInfo, wait time.Duration) {
	for ; ctx.Err() == nil; wait = catchUpInterval {
		moment, cancel := context.WithTimeout(ctx, wait)
		_, err := p.Wait(moment)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || job.Exit == nil && p.Offset() >= job.Offset {
			return
		}
	}
}

type stopInput struct {
	Job int `json:"job" jsonschema:"a number that start_job gave"`
}

// stopJob is the tool stop_job.
func stopJob(ctx context.Context, sb sandbox.Sandbox, in stopInput, r *reply) error {
	job, err := findJob(ctx, sb, in.Job)
	if err != nil {
		return err
	}
	p, err := sb.Attach(ctx, job.ID, sandbox.AttachOptions{Offset: job.Offset, Stdout: io.Discard, Stderr: io.Discard})
	if err != nil {
		return err
	}
	defer p.Detach()
	if err := p.Kill(ctx); err != nil {
		return err
	}
	if _, err := p.Wait(ctx); err != nil {
		return err
	}
	r.note("Job %d has ended.", job.ID)
	return nil
}
