-- Jobs run in containers.
local function refuse(reason)
    slurm.log_user(reason)
    return slurm.ERROR
end

function slurm_job_submit(job)
    if not job.script:find("apptainer%s+exec") then return refuse("run in a container") end
    return slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end
