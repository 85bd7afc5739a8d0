"""Why a job is slow, or will run out of room: from the ranks' statuses to findings."""
