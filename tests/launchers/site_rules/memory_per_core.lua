-- Every job names an account, and asks for memory per core.
local function refuse(reason)
    slurm.log_user(reason)
    return slurm.ERROR
end

function slurm_job_submit(job)
    if job.account == nil then return refuse("name an account") end
    if job.min_mem_per_cpu == nil then return refuse("use --mem-per-cpu") end
    return slurm.SUCCESS
end

function slurm_job_modify()
    return slurm.SUCCESS
end
